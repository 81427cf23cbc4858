"""A child process that builds a model as vLLM does, with no weights, and describes its MoE layers.

Reading a config is vLLM's job, for every family. This runs on the host platform, which leaves the parent's
accelerator alone. Arguments: the model, the dtype, whether to trust its code, and where to put the answer.
"""

import functools
import json
import pickle
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype

from ..integrations.vllm.describe import describe
from ..ops.checks import Unsupported
from .config import read_config
from .layers import Built, Layer

DTYPES = {"": "auto", "bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def _forgive_attention(kind: type) -> None:
    """The MoE layers are all that matters, and a model's attention may want a GPU."""
    if (
        "__init__" not in vars(kind)
        or not kind.__name__.endswith("Attention")
        or ".models." not in kind.__module__
    ):
        return
    build = kind.__init__  # type: ignore[misc]

    @functools.wraps(build)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            build(self, *args, **kwargs)
        except Exception:
            torch.nn.Module.__init__(self)

    kind.__init__ = __init__  # type: ignore[misc]


def inspect(model: str, dtype: str, trusted: bool, scratch: Path) -> Built | ValueError:
    config = read_config(model)
    # Its kernels are not here. The parent reads the format from the config.
    config.pop("quantization_config", None)
    options: dict[str, Any] = dict(model=str(scratch))
    if trusted and "auto_map" in config:
        source = Path(model).parent if Path(model).is_file() else model
        options = dict(model=str(source), trust_remote_code=True, hf_overrides={"quantization_config": None})
    untrusted = bool(config.pop("auto_map", None)) and not trusted
    if not config.get("architectures") and config["model_type"] in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        config["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]]
    (scratch / "config.json").write_text(json.dumps(config))

    torch.nn.Module.__init_subclass__ = classmethod(_forgive_attention)  # type: ignore[assignment, method-assign]
    vars(torch.cuda).update(Stream=mock.Mock, Event=mock.Mock)
    registry._run_in_subprocess = lambda function: function()  # this process is disposable already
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
    where = traceback.extract_tb(error.__traceback__)[-1]
    said = " ".join(str(error).replace(str(scratch), model).split())[:400] or where.line
    return f"{type(error).__name__}: {said}"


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
        except Exception as error:
            found = ValueError(
                f"vLLM cannot build {model} without an accelerator ({_cause(error, model, Path(folder))}); "
                "if it serves on yours, the log will say what the plugin did"
            )
    Path(answer).write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
