"""In a child process: build a model as serving would, with no weights, and describe what comes out."""

import contextlib
import copy
import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from unittest import mock

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm.config import EPLBConfig, VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.usage.usage_lib import UsageContext
from vllm.utils.torch_utils import set_default_torch_dtype

from .. import settings
from ..integrations.vllm.judging import planned
from ..integrations.vllm.loading import offload, owning
from ..integrations.vllm.loading.budget import Sized, runners_of, table_bytes, tables_of
from ..integrations.vllm.loading.sizing import KnownLayers, build_draft, draft_config_of
from ..integrations.vllm.serving.gate import GateSite
from ..integrations.vllm.startup import gate_sites
from ..integrations.vllm.upstream.layer import options_of_engine
from ..integrations.vllm.upstream.methods import activation_rounding
from ..ops.checks import Unservable, Unsupported
from ..runners import platform_named
from . import weightless
from .config import Config, is_lone_config, read_config
from .failures import why_not
from .question import DTYPES, Layer, Question

if TYPE_CHECKING:
    from ..integrations.gguf.file import GgufFile

INHERITED = ("quantization_config", "expert_dtype")  # by a text model from its wrapper
META = torch.device("meta")
Answer = TypeVar("Answer")


def layers_of(question: Question) -> list[Layer]:
    """Describe each MoE layer of a model. Raises ValueError."""
    return inspect(question, lambda engine: BuiltModel(engine, offloaded=has_fixed_share()).layers)


def has_fixed_share() -> bool:
    """Say whether the settings offload the experts even if they fit."""
    return settings.resident() not in (1, "auto")


def inspect(question: Question, job: "Callable[[Engine], Answer]") -> Answer:
    """Return what a job makes of the model's engine. Any failure becomes a ValueError with its cause."""

    @torch.no_grad()
    def attempt(question: Question) -> Answer:
        """Run the job. If that fails and the model may have vision or audio towers, run it without them."""
        engine = None
        with weightless.OnMeta():
            try:
                engine = Engine(question)
                return job(engine)
            except Exception:
                # A tower may need the model's processor, or its tokenizer.
                with contextlib.suppress(Exception):
                    if _may_have_towers(question, engine):
                        return job(Engine(question._replace(text_only=True)))
                raise

    try:
        return attempt(question)
    except weightless.ImportFailed as failure:
        raise why_not(failure.args[0], question, attempt) from None
    except Exception as error:
        raise why_not(error, question, attempt) from None


def _may_have_towers(question: Question, engine: "Engine | None") -> bool:
    if engine is None:
        return "text_config" in (question.config or read_config(question.model))
    return engine.config.model_config.is_multimodal_model


class Engine:
    """This holds vLLM's config for a question, from which the model can be built more than once."""

    def __init__(self, question: Question) -> None:
        self.question = question
        self.platform = platform_named(question.device)
        self.config = _engine_config(question)
        self.config.device_config.device = META
        if settings.offloads():
            offload.check_options(self.config, type(self.platform))
        self.is_gguf = self.config.load_config.load_format == offload.GGUF_FORMAT

    @functools.cached_property
    def gguf_file(self) -> "GgufFile":
        from ..integrations.gguf.file import opened  # it needs the gguf extra

        return opened(self.config.model_config.model_weights)

    @contextlib.contextmanager
    def building(self, offloaded: bool = False) -> Iterator[None]:
        """Surround one build with what a worker's loader would."""
        with contextlib.ExitStack() as stack:
            stack.callback(KnownLayers(self.config).forget_later_ones)
            stack.enter_context(set_current_vllm_config(self.config))
            stack.enter_context(set_default_torch_dtype(self.config.model_config.dtype))
            if offloaded:
                offload.check_options(self.config, type(self.platform))
                stack.enter_context(offload.Loading(self.config))
            elif not self.question.on_rocm or options_of_engine(self.config).other_all2all:
                stack.enter_context(mock.patch.object(owning, "method_for", owning.plain_method_for))
            if not self.question.on_rocm:
                stack.enter_context(weightless.with_any_linear_kernel())
            weightless.be_first_rank(self.question.tp, self.question.dp)
            yield

    def draft(self) -> Sized | None:
        """Build the draft model, if there is one."""
        if draft_config_of(self.config) is None:
            return None
        with self.building():
            return build_draft(self.config, META)


class BuiltModel:
    """This is one rank's model on the meta device, with its experts as the platform would load them."""

    def __init__(self, engine: Engine, offloaded: bool) -> None:
        self._engine = engine
        self._offloaded = offloaded
        self.layers: list[Layer] = []
        self.expert_bytes: list[int] = []  # of each layer
        with engine.building(offloaded):
            with META:
                model = initialize_model(engine.config)
            unbuilt_bytes = _fill_from_gguf(model, engine.gguf_file) if engine.is_gguf else 0
            self.target = Sized(model, unbuilt_bytes)
            sites = gate_sites(model)
            for runner in runners_of(model):
                loaded_bytes = self._process(runner)
                layer, growth = self._describe(sites[runner])
                self.layers.append(layer)
                self.expert_bytes.append(int(loaded_bytes * growth))

    def _process(self, runner: MoERunner) -> int:
        """Do to a layer what vLLM does after loading it, and return the bytes of its experts."""
        experts = runner.routed_experts
        config = runner.moe_config
        if not 1 <= config.experts_per_token <= config.num_experts:
            raise ValueError(
                f"it chooses {config.experts_per_token} experts for a token, of {config.num_experts}"
            )
        if experts._expert_map is not None:  # vLLM keeps it off the meta device
            experts._expert_map = experts._expert_map.to(META)
        if self._offloaded:  # the layer gave its tables' memory back, and a worker would give it new
            for table in tables_of(experts):
                table.data = table.data.contiguous()
        stored_bytes = table_bytes(experts)
        if options_of_engine(self._engine.config).other_all2all:  # its library needs the other ranks
            return stored_bytes
        with META:
            experts.quant_method.process_weights_after_loading(experts)
        has_tables = any(each.dim() > 2 for each in tables_of(experts))  # or a kernel's own objects hold them
        return table_bytes(experts) if has_tables else stored_bytes

    def _describe(self, site: GateSite) -> tuple[Layer, float]:
        """Describe a layer, and say by what factor the platform's own loader would grow its experts."""
        platform = self._engine.platform
        runner = site.runner
        method = runner.routed_experts.quant_method
        decision, stored, _ = planned(site, platform, platform.choose_backend("auto"))
        if stored is None:
            return Layer(None, decision.spans[0].reason, refused=decision.spans[0].no_fallback), 1
        try:
            record = platform.as_loaded(stored, type(method).__name__)
        except Unsupported as error:
            return Layer(None, str(error), refused=isinstance(error, Unservable)), 1
        layer = Layer(
            replace(record, offloaded=self._offloaded),
            shared_experts=runner._shared_experts is not None,
            output_scale=runner.routed_scaling_factor,
            rounds_to=activation_rounding(method),
        )
        return layer, record.shape.expert_bytes / stored.shape.expert_bytes


def _fill_from_gguf(model: torch.nn.Module, file: "GgufFile") -> int:
    """Give a model its experts' shapes, and return the bytes of the dense matrices that it still lacks."""
    from ..integrations.gguf.loader.weights import Weights
    from ..integrations.gguf.model.layout import Layout

    weights = Weights(Layout(file)).without_values()
    unbuilt = weights.packed_bytes(model)
    weights.load_experts(weights.checked_layers(model))
    return unbuilt


def _source_of(question: Question) -> str:
    """Return the name that vLLM is to read. It takes no lone config, so one is copied to this folder."""
    config = question.config
    if question.text_only:
        config = _text_config(config or read_config(question.model)) or config
    if config is None and is_lone_config(question.model):
        config = read_config(question.model)
    if config is None:
        return question.model.removesuffix("/config.json")
    Path("config.json").write_text(json.dumps(config))
    return str(Path.cwd())


def _text_config(config: Config) -> Config | None:
    """Return the config of the language model inside another, if it has a class of its own."""
    text = config.get("text_config") or {}
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(text.get("model_type", ""))
    if architecture is None:
        return None
    inherited = {key: config[key] for key in INHERITED if key in config}
    return inherited | text | {"architectures": [architecture]}


def _engine_config(question: Question) -> VllmConfig:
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
        hf_overrides={"quantization_config": None} if question.unquantised else {},
        language_model_only=question.text_only,
        skip_tokenizer_init=True,
        enforce_eager=True,
        **copy.deepcopy(question.serving.given()),  # vLLM writes in the draft's options
    )
    return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
