"""In a child process: build a model as serving would, with no weights, and describe what comes out."""

import bisect
import contextlib
import json
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from pydantic import ValidationError
from transformers import PretrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm.config import EPLBConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.usage.usage_lib import UsageContext
from vllm.utils.torch_utils import set_default_torch_dtype

from .. import settings
from ..integrations.vllm.judging import planned
from ..integrations.vllm.loading import offload, owning
from ..integrations.vllm.loading.budget import budget_of, runners_of, table_bytes, tables_of
from ..integrations.vllm.startup import gate_sites
from ..integrations.vllm.upstream.methods import activation_rounding
from ..ops.checks import Unservable, Unsupported
from ..plan.memory import Budget
from ..plan.platform import Platform
from ..runners import platform_named
from . import weightless
from .config import is_gguf
from .question import DTYPES, Built, Layer, Question

INHERITED = ("quantization_config", "expert_dtype")  # by a text model from its wrapper
SHORT_CONTEXT = 8192  # with less room than this, offloading is the better way


def inspect(question: Question) -> Built:
    """Raises ValueError."""
    platform = platform_named(question.device)
    try:
        with torch.no_grad(), weightless.OnMeta():
            try:
                return _inspect(question, platform)
            except Exception as error:
                # A tower may need the model's processor, or its tokenizer.
                with contextlib.suppress(Exception):
                    return _inspect(question._replace(text_only=True), platform)._replace(text_only=True)
                raise error
    except weightless.ImportFailed as failure:
        raise _why_not(failure.args[0], question) from None
    except Exception as error:
        raise _why_not(error, question) from None


def _inspect(question: Question, platform: Platform) -> Built:
    share = settings.resident()
    resident = Build(question, platform, offloaded=isinstance(share, float) and share < 1)
    if not (question.card_bytes and resident.layers):
        return Built(resident.layers)
    longest = 0 if resident.offloaded else resident.longest_context()
    wanted = question.max_model_len or min(resident.config.model_config.max_model_len, SHORT_CONTEXT)
    context = question.max_model_len or max(longest, wanted)
    built = Built(resident.layers, resident.budget(context), context, longest)
    if longest >= wanted:
        return built
    try:
        pooled = resident if resident.offloaded else Build(question, platform, offloaded=True)
        budget = pooled.budget(context)
        runners, ranks = runners_of(pooled.model), question.tp * question.dp
        if question.host_bytes and not (isinstance(share, float) and share < 1):
            budget = offload.split(budget, runners, question.host_bytes, ranks)
        offload.share_of(budget, runners, "auto")
        if question.host_bytes:
            offload.check_host_memory(ranks * budget.pooled, question.host_bytes, "the experts")
    except settings.PluginError as error:
        return built._replace(not_offloaded=str(error).partition(", but ")[2])
    return built._replace(layers=built.layers if share == 1 else pooled.layers, offloaded=budget)


class Build:
    def __init__(self, question: Question, platform: Platform, offloaded: bool) -> None:
        self.question, self.platform, self.offloaded, self.unbuilt = question, platform, offloaded, 0
        self.expert_bytes: dict[Any, float] = {}  # of each runner, as the platform loads them
        self.config = config = _engine_config(question)
        if offloaded:
            offload.check_options(config, type(platform))
        config.device_config.device = torch.device("meta")
        with contextlib.ExitStack() as stack:
            stack.enter_context(set_current_vllm_config(config))
            stack.enter_context(set_default_torch_dtype(config.model_config.dtype))
            if offloaded:
                stack.enter_context(offload.Loading(config))
            elif not question.on_rocm:
                stack.enter_context(mock.patch.object(owning, "method_for", owning.plain_method_for))
            if not question.on_rocm:
                stack.enter_context(weightless.with_any_linear_kernel())
            weightless.be_first_rank(question.tp, question.dp)
            self.model = self._from_gguf() if is_gguf(Path(question.model)) else self._from_config()
            self.sites = gate_sites(self.model)
            self.layers = list(map(self._layer, runners_of(self.model)))

    def _from_config(self) -> Any:
        with torch.device("meta"):
            return initialize_model(self.config)

    def _from_gguf(self) -> Any:
        from ..integrations.gguf.file import opened  # these need the gguf extra
        from ..integrations.gguf.loader.weights import Weights
        from ..integrations.gguf.model.layout import Layout

        weights = Weights(Layout(opened(self.question.model))).without_values()
        self.unbuilt = weights.packed_bytes(model := self._from_config())
        weights.load_experts(weights.checked_layers(model))
        return model

    def _layer(self, runner: Any) -> Layer:
        experts, config = runner.routed_experts, runner.moe_config
        if not 1 <= config.experts_per_token <= config.num_experts:
            raise ValueError(
                f"it chooses {config.experts_per_token} experts for a token, of {config.num_experts}"
            )
        if experts._expert_map is not None:  # vLLM keeps it off the meta device
            experts._expert_map = experts._expert_map.to("meta")
        self.expert_bytes[runner] = table_bytes(experts)
        with torch.device("meta"):
            experts.quant_method.process_weights_after_loading(experts)
        if any(each.dim() > 2 for each in tables_of(experts)):  # else a kernel's own objects hold them
            self.expert_bytes[runner] = table_bytes(experts)
        decision, record, _ = planned(self.sites[runner], self.platform, self.platform.choose_backend("auto"))
        if record is None:
            return Layer(None, decision.spans[0].reason, refused=decision.spans[0].no_fallback)
        try:
            stored, record = record, self.platform.as_loaded(record, type(experts.quant_method).__name__)
            self.expert_bytes[runner] *= record.shape.expert_bytes / stored.shape.expert_bytes
        except Unsupported as error:
            return Layer(None, str(error), refused=isinstance(error, Unservable))
        return Layer(
            replace(record, offloaded=self.offloaded),
            shared_experts=runner._shared_experts is not None,
            output_scale=runner.routed_scaling_factor,
            rounds_to=activation_rounding(experts.quant_method),
        )

    def budget(self, context: int) -> Budget:
        sizes = list(map(int, self.expert_bytes.values()))
        whole, self.config.model_config.max_model_len = self.config.model_config.max_model_len, context
        budget = budget_of(self.model, self.config, self.question.card_bytes, sizes, self.unbuilt)
        self.config.model_config.max_model_len = whole
        return budget

    def longest_context(self) -> int:
        """With every expert on the card, in steps of 1,024 tokens."""
        whole = self.config.model_config.max_model_len
        contexts = [*range(1024, whole, 1024), whole]
        fitting = bisect.bisect(contexts, False, key=lambda tokens: not self.budget(tokens).fits)
        return contexts[fitting - 1] if fitting else 0


def _source_of(question: Question) -> str:
    """What vLLM is to read. It takes a folder, and this process has one of its own."""
    source = Path(question.model)
    if is_gguf(source):
        return question.model
    config = PretrainedConfig.get_config_dict(question.model)[0]
    text = config.get("text_config") or {}
    if question.text_only and (name := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(text.get("model_type", ""))):
        config = {key: config[key] for key in INHERITED if key in config} | text | {"architectures": [name]}
    elif source.name == "config.json" or not source.is_file():
        return question.model.removesuffix("/config.json")
    Path("config.json").write_text(json.dumps(config))
    return str(Path.cwd())


def _engine_config(question: Question) -> Any:
    arguments = EngineArgs(
        model=_source_of(question),
        dtype=DTYPES.get(question.dtype, "auto"),
        trust_remote_code=question.trust_remote_code,
        tensor_parallel_size=question.tp,
        data_parallel_size=question.dp,
        enable_expert_parallel=question.ep,
        enable_lora=question.lora,
        enable_eplb=question.redundant_experts is not None,
        eplb_config=EPLBConfig(num_redundant_experts=question.redundant_experts or 0),
        max_model_len=question.max_model_len or None,
        hf_overrides={"quantization_config": None} if question.unquantised else {},
        language_model_only=question.text_only,
        skip_tokenizer_init=True,
        enforce_eager=True,
    )
    return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)


def _why_not(error: Exception, question: Question) -> ValueError:
    if isinstance(error, AttributeError) and isinstance(error.obj, PretrainedConfig):
        return ValueError(
            f"the config of {question.name} has no {error.name}, which vLLM needs; use the published config"
        )
    if isinstance(error, ModuleNotFoundError):
        return ValueError(f"building {question.name} needs the Python package {error.name}; install it")
    raised = traceback.extract_tb(error.__traceback__)[-1]
    said = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
    said = " ".join(said.replace(str(Path.cwd()), question.name).split())[:400] or str(raised.line)
    refusals = ValueError, NotImplementedError, AssertionError, Unsupported, settings.PluginError
    if isinstance(error, refusals):
        return ValueError(f"vLLM would not start {question.name} on {question.device}: {said}")
    return ValueError(
        f"{question.name} cannot be built without a card ({type(error).__name__}: {said}, in "
        f"{Path(raised.filename).name}). If it serves on your device, the log will say what the plugin did"
    )
