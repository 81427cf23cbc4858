"""A child process that builds a model as vLLM does, with no weights, and describes its MoE layers.

Reading a config is vLLM's job, for every family. This runs on the host platform, which leaves the parent's
accelerator alone. Arguments: the model, the dtype, whether to trust its code, and where to put the answer.
"""

import functools
import json
import pickle
import re
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from pydantic import ValidationError
from transformers import PretrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends import fa_utils

from ..integrations.vllm.describe import describe
from ..ops.checks import Unsupported
from .config import read_config
from .layers import Built, Layer

DTYPES = {"": "auto", "bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
BESIDE_THE_POINT = re.compile(r"(Attention|(Audio|Vision|Perception)(Encoder|Transformer))$")


class _Absent(torch.nn.Module):
    """Its layer may go on to configure its parts."""

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name.startswith("_") else mock.MagicMock(weight=torch.empty(0))


def _forgive(kind: type) -> None:
    """The MoE layers are all that matters, and a model's attention or its towers may want a GPU."""
    if (
        "__init__" not in vars(kind)
        or not BESIDE_THE_POINT.search(kind.__name__)
        or ".models." not in kind.__module__
    ):
        return
    build = kind.__init__  # type: ignore[misc]

    @functools.wraps(build)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            build(self, *args, **kwargs)
        except Exception:
            if type(self).__init__ is not __init__ and BESIDE_THE_POINT.search(type(self).__name__):
                raise  # for the subclass to be forgiven, whole
            self.__class__ = _Absent
            torch.nn.Module.__init__(self)

    kind.__init__ = __init__  # type: ignore[misc]


class _ImportFailed(BaseException):
    """vLLM would swallow an Exception, and say only that it failed to inspect the model."""


def _here(inspect_class: Callable[[], Any]) -> Any:
    """In place of a subprocess: this one is disposable already."""
    try:
        return inspect_class()
    except Exception as error:
        raise _ImportFailed(error) from error


def inspect(model: str, dtype: str, trusted: bool, scratch: Path) -> Built | ValueError:
    config, options = read_config(model), dict[str, Any](model=str(scratch))
    if not config.get("architectures") and config["model_type"] not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        # The text model exists only inside its wrapper.
        config, options["language_model_only"] = read_config(model, text_only=False), True
    # Its kernels are not here. The parent reads the format from the config.
    config.pop("quantization_config", None)
    if trusted and "auto_map" in config:
        source = Path(model).parent if Path(model).is_file() else model
        options = dict(model=str(source), trust_remote_code=True, hf_overrides={"quantization_config": None})
    untrusted = bool(config.pop("auto_map", None)) and not trusted
    if not config.get("architectures") and config["model_type"] in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        config["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]]
    (scratch / "config.json").write_text(json.dumps(config))

    torch.nn.Module.__init_subclass__ = classmethod(_forgive)  # type: ignore[assignment, method-assign]
    vars(torch.cuda).update(Stream=mock.Mock, Event=mock.Mock)
    flash = "vllm.vllm_flash_attn", "vllm.vllm_flash_attn.flash_attn_interface"
    sys.modules.update(dict.fromkeys(flash, mock.MagicMock()))
    vars(fa_utils).setdefault("compile_flash_attn_varlen_func_from_specs", None)
    registry._run_in_subprocess = _here
    arguments = EngineArgs(dtype=DTYPES[dtype], skip_tokenizer_init=True, enforce_eager=True, **options)
    try:
        vllm_config = arguments.create_engine_config()
    except Exception as error:
        way_out = "pass --trust-remote-code to run its own code" if untrusted else "mend it, or upgrade vLLM"
        return ValueError(f"vLLM refuses the config of {model} ({_cause(error, model, scratch)}); {way_out}")
    with set_current_vllm_config(vllm_config), set_default_torch_dtype(vllm_config.model_config.dtype):
        init_distributed_environment(1, 0, f"file://{scratch}/ranks", 0, "gloo")
        initialize_model_parallel()
        vllm_config.device_config.device = torch.device("meta")
        with torch.device("meta"):
            built = initialize_model(vllm_config)
    runners = [module for module in built.modules() if isinstance(module, MoERunner)]
    for top_k, experts in {
        (each.moe_config.experts_per_token, each.moe_config.num_experts) for each in runners
    }:
        if not 1 <= top_k <= experts:
            return ValueError(
                f"{model} chooses {top_k} experts for a token, of {experts}; use 1 to {experts}"
            )
    others = sum(each.numel() for name, each in built.named_parameters() if ".routed_experts." not in name)
    return Built(list(map(_layer, runners)), others)


def _cause(error: Exception, model: str, scratch: Path) -> str:
    said = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
    said = " ".join(said.replace(str(scratch), model).split())[:400]
    return f"{type(error).__name__}: {said or traceback.extract_tb(error.__traceback__)[-1].line}"


def _why_not_built(error: Exception, model: str, scratch: Path) -> ValueError:
    if isinstance(error, AttributeError) and isinstance(error.obj, PretrainedConfig):
        return ValueError(
            f"the config of {model} has no {error.name}, which vLLM needs; use the published config"
        )
    where = Path(traceback.extract_tb(error.__traceback__)[-1].filename).name
    return ValueError(
        f"vLLM cannot build {model} on a CPU: {_cause(error, model, scratch)}, in {where}. "
        "If it serves on your device, the log will say what the plugin did"
    )


def _layer(runner: Any) -> Layer:
    try:
        record, reason = describe(runner)[0], ""
    except Unsupported as error:
        record, reason = None, str(error)
    return Layer(
        record,
        reason,
        runner._shared_experts is not None,
        runner.routed_scaling_factor,
        name=runner.layer_name,
    )


def main(model: str, dtype: str, trusted: str, answer: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        try:
            found = inspect(model, dtype, bool(trusted), Path(folder))
        except _ImportFailed as failure:
            found = _why_not_built(failure.args[0], model, Path(folder))
        except Exception as error:
            found = _why_not_built(error, model, Path(folder))
    Path(answer).write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
