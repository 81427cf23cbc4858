"""vllm-gguf-plugin's MoE path as a baseline, read from its package folder. vLLM is not imported."""

import ast
import importlib
import sys
import types
from pathlib import Path
from typing import Any

import torch
import triton

from ...ops.backends.triton.launches import plain_rows
from ...ops.spec import Experts, Routing
from ...ops.testing.bench import Forward
from . import vllm_source


class _WithoutVllm(ast.NodeTransformer):
    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.ImportFrom | None:
        return None if (node.module or "").startswith("vllm.") else node


def cut_from(package: Path, native: bool) -> Any:
    """Its `_fused_moe_gguf`, on its native kernels or on its Triton ones."""
    if not (package / "ops.py").is_file():
        raise ValueError(f"{package} has no ops.py; pass the folder of an unpacked vllm_gguf_plugin 0.0.5")
    if "gguf_baseline" not in sys.modules:
        sys.modules["gguf_baseline"] = types.ModuleType("gguf_baseline")
        sys.modules["gguf_baseline"].__path__ = [str(package)]
    loaded = importlib.import_module("gguf_baseline.ops")
    if native and not loaded._CUDA_AVAILABLE:
        raise NotImplementedError("its native kernels do not load here")
    names = vars(loaded) | dict(_CUDA_ENABLED=native, moe_align_block_size=_align)
    _define_functions(package / "ops.py", names)
    names |= dict(
        ops=types.SimpleNamespace(**names),
        MMQ_QUANT_TYPES=loaded._CUDA_GEMM_QUANT_TYPES,
        MMVQ_QUANT_TYPES=loaded._CUDA_GEMV_QUANT_TYPES,
        MoEActivation=types.SimpleNamespace(from_str=str),
        apply_moe_activation=_activate,
    )
    _define_functions(package / "quantization/fused_moe.py", names)
    return names["_fused_moe_gguf"]


def _define_functions(path: Path, names: dict[str, Any]) -> None:
    tree = _WithoutVllm().visit(ast.parse(path.read_bytes()))
    tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    exec(compile(tree, str(path), "exec"), names)


def _align(ids: torch.Tensor, rows: int, experts: int) -> tuple[torch.Tensor, ...]:
    return vllm_source.sorted_blocks(ids, experts, rows)


def _activate(_: str, out: torch.Tensor, projected: torch.Tensor) -> None:
    grid = len(out), triton.cdiv(out.shape[1], 1024)
    vllm_source.silu_and_mul[grid](projected, plain_rows(out), 1024)


def baseline(
    package: Path, native: bool, experts: Experts, routing: Routing, bias: torch.Tensor | None
) -> Forward:
    """A contender. vLLM's `_moe_C` library must be loaded, and the `gguf` package importable."""
    from gguf import GGMLQuantizationType

    up, down = experts.matrices
    if up.format.family != "ggml" or not up.format.is_packed:
        raise NotImplementedError("it has kernels only for quantised GGUF experts")
    run = cut_from(package, native)
    kinds = [int(GGMLQuantizationType[weight.format.name]) for weight in (up, down)]
    return lambda x, logits: run(
        x, up.data, down.data, *vllm_source.route(logits, routing, bias), *kinds, "silu"
    )
