"""`habana_frameworks.torch` on a CPU: the MoE op's real schemas, refusing what the real op refuses.

It imports nothing from the plugin. Like the real op, it is one implementation in a graph and another outside.
"""

import importlib.machinery
import importlib.util
import os
import re
import sys
import types
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

FP8 = torch.float8_e4m3fn
IN = "Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, Tensor[] w12, Tensor[] w3"
BIAS = "Tensor[] w12_bias, Tensor[] w3_bias"
WS = "Tensor[] d_scale_w12, Tensor[] d_scale_w3"
XS = "Tensor d_scale_hidden_states"
MS = "Tensor[] d_scale_intermediate_hidden_states"
TAIL = "bool permuted_weights, str activation, int experts_min, int experts_max"
CH = "int chunk_size=0, int total_experts=0"
OAI = f"bool permuted_weights, int experts_min, int experts_max, {CH}, float alpha=1.702, float limit=7.0"
OVERLOADS = {
    "fused_weights": f"{IN}, {TAIL}, *, bool? recomp=True, {CH}",
    "fp8_fused_weights": f"{IN}, {XS}, {MS}, {WS}, {TAIL}, *, {CH}",
    "fp8_fused_weights_dynamic": f"{IN}, {XS}, {WS}, {TAIL}, *, {CH}",
    "fp8_fused_weights_blockwise": f"{IN}, {WS}, int block_size, {TAIL}, *, {CH}",
    "bias_fused_weights": f"{IN}, {BIAS}, *, {OAI}",
    "bias_fp8_fused_weights": f"{IN}, {BIAS}, {XS}, {MS}, {WS}, *, {OAI}",
    "fp8_measurement_fused_weights": f"{IN}, {TAIL}, bool measurement_mode",
}
for fused, name in {
    "fused_weights": "default",
    "fp8_fused_weights": "fp8",
    "fp8_fused_weights_dynamic": "fp8_dynamic",
    "fp8_fused_weights_blockwise": "fp8_blockwise",
}.items():
    OVERLOADS[name] = re.sub(r"(Tensor\[\] \w*w)12", r"\g<1>1, \g<1>2", OVERLOADS[fused])
OVERLOADS["fp8_fused_weights_dynamic"] += ", bool is_gated=True"
# From the bridge's int4 test and vllm-gaudi's MXFP4 calls, which show the order and the keywords.
ZS, MX = "Tensor[]? zeros_w12, Tensor[]? zeros_w3", "int block_size, bool is_fp4"
OVERLOADS["int4_fused_weights"] = f"{IN}, {WS}, {ZS}, *, {TAIL}, bool is_signed, {CH}"
OVERLOADS["mxfp4_fused_weights"] = f"{IN}, {WS}, *, {MX}, {TAIL}, {CH}"
OVERLOADS["bias_mxfp4_fused_weights"] = f"{IN}, {BIAS}, {WS}, *, {MX}, {OAI}"


@dataclass
class Gaudi:
    device: str = "cpu"
    name: str = "GAUDI3"
    running_graph: bool = False
    calls: list = field(default_factory=list)  # the stand-in's (overload, arguments)
    in_graph: list = field(default_factory=list)  # for each call

    @property
    def fp8_max(self):
        return 240.0 if self.name == "GAUDI2" else 448.0

    def compile(self, function):
        return torch.compile(function, backend="hpu_backend", fullgraph=True, dynamic=False)

    def _backend(self, graph, inputs):
        def run(*arguments):
            self.running_graph = True
            try:
                return graph(*arguments)
            finally:
                self.running_graph = False

        return run


chip = Gaudi()
_library = None


def connect(monkeypatch):
    global chip
    if importlib.util.find_spec("habana_frameworks"):
        import habana_frameworks.torch  # noqa: F401

        return Gaudi("hpu", torch.hpu.get_device_name())
    chip = Gaudi()
    _define_ops()
    for name in ("habana_frameworks", "habana_frameworks.torch"):
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
        monkeypatch.setitem(sys.modules, name, module)
    hpu = types.SimpleNamespace(get_device_name=lambda: chip.name, is_available=lambda: False)
    hpu.Stream, hpu.Event = torch.Stream, torch.Event  # Dynamo looks for them
    monkeypatch.setattr(torch, "hpu", hpu, raising=False)
    return chip


def _define_ops():
    global _library
    if _library is not None:
        return
    _library = torch.library.Library("hpu", "FRAGMENT")
    for overload, parameters in OVERLOADS.items():
        name = f"mixture_of_experts.{overload}".removesuffix(".default")
        _library.define(
            f"{name}({parameters}) -> {'(Tensor, Tensor)' if 'measurement' in name else 'Tensor'}"
        )
        _library.impl(name, lambda *args, o=overload, **kwargs: _moe(o, args, kwargs), "CPU")
        _library.impl(name, lambda x, *_, o=overload, **__: torch.empty_like(x, dtype=_out(o, x)), "Meta")
    _library.define(
        "cast_to_fp8_v2(Tensor input, Tensor? scale=None, bool stochastic_rounding=False, "
        "bool is_amax=False, ScalarType dtype=None, int[]? scale_shape=None) -> (Tensor, Tensor)"
    )
    _library.define(
        "fp8_gemm_v2(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype, "
        "Tensor? A_scale_inv=None, Tensor? B_scale_inv=None, Tensor? bias=None, bool accumulate=False, "
        "int[]? B_scale_shape=None) -> Tensor"
    )
    for key in ("CPU", "Meta"):
        _library.impl("cast_to_fp8_v2", _cast, key)
        _library.impl("fp8_gemm_v2", _fp8_gemm, key)
    torch._dynamo.register_backend(lambda graph, inputs, **_: chip._backend(graph, inputs), "hpu_backend")


def _cast(x, scale=None, *_):
    return _to_fp8(x if scale is None else x * scale), x.new_empty(0)


def _fp8_gemm(a, transpose_a, b, transpose_b, addend, out_dtype):
    _require(a.dtype == b.dtype == FP8 and addend is None, "fp8_gemm_v2 multiplies two FP8 tensors")
    _require(out_dtype in (torch.float32, torch.bfloat16), "fp8_gemm_v2 gives fp32 or bf16")
    return ((a.mT if transpose_a else a).float() @ (b.mT if transpose_b else b).float()).to(out_dtype)


def _to_fp8(values):
    return values.float().clamp(-chip.fp8_max, chip.fp8_max).to(FP8)


def _takes_fp8(overload):
    return "fp8" in overload and "measurement" not in overload


def _out(overload, x):
    return torch.bfloat16 if _takes_fp8(overload) else x.dtype


def _require(condition, rule):
    if not condition:
        raise RuntimeError(f"hpu::mixture_of_experts: {rule}")


def _moe(overload, args, kwargs):
    schema = getattr(torch.ops.hpu.mixture_of_experts, overload)._schema.arguments
    given = {each.name: each.default_value for each in schema}
    a = types.SimpleNamespace(**(given | dict(zip(given, args, strict=False)) | kwargs))
    chip.calls.append((overload, a))
    chip.in_graph.append(in_graph := chip.running_graph or os.environ.get("PT_HPU_LAZY_MODE") == "1")
    if "4_fused" in overload:
        _require(in_graph, "the int4 and MXFP4 overloads do not run eagerly")
        a = _expanded(a)
    _check(overload, a)
    table, shares = a.expert_routing_table, a.router_weights.float()
    if in_graph:
        by_expert = [(shares * (table == e)).sum(1) for e in range(a.experts_min, a.experts_max + 1)]
    else:
        _require(table.max() < len(a.w3), "eager ids index the list, whatever the range")
        by_expert = shares.new_zeros(len(table), len(a.w3)).scatter(1, table, shares).T
    x = a.hidden_states.float()
    if hasattr(a, "d_scale_hidden_states"):
        x = x * a.d_scale_hidden_states.reshape(-1, 1)
    out = sum(share[:, None] * _expert(overload, a, x, e, in_graph) for e, share in enumerate(by_expert))
    out = out.to(_out(overload, a.hidden_states))
    return (out, torch.ones(len(a.w3))) if "measurement" in overload else out


def _expanded(a):
    """The same call on bf16 weights."""
    from torchao.prototype.mx_formats.mx_tensor import to_dtype

    def int4(words, scale, zero):
        _require(words.dtype == torch.int32, "int4 weights are int32 words")
        _require(scale.dtype == torch.bfloat16, "int4 scales are bf16")
        _require(
            zero is None or (zero.dtype, zero.shape) == (scale.dtype, scale.shape), "zeros are as the scales"
        )
        codes = (words[..., None] >> torch.arange(0, 32, 4) & 15).view(*scale.shape, -1)
        codes = (codes ^ 8) - 8 if a.is_signed else codes
        return (
            (codes - (0 if zero is None else zero.float()[..., None])) * scale.float()[..., None]
        ).flatten(1)

    def mxfp4(data, scale, _):
        _require(data.dtype == scale.dtype == torch.uint8, "MXFP4 weights and scales are uint8")
        _require(a.expert_routing_table.dtype == torch.int32 and a.is_fp4, "MXFP4 takes int32 ids")
        return to_dtype(
            data, scale.view(torch.float8_e8m0fnu), torch.float4_e2m1fn_x2, a.block_size, torch.float32
        )

    given = dict(vars(a), expert_routing_table=a.expert_routing_table.long())
    decode = mxfp4 if given.pop("block_size", None) else int4
    for name in ("w12", "w3"):
        parts = (
            given[name],
            given.pop(f"d_scale_{name}"),
            given.pop(f"zeros_{name}", None) or [None] * len(a.w3),
        )
        given[name] = [decode(*each).bfloat16() for each in zip(*parts, strict=True)]
    return types.SimpleNamespace(**given)


def _check(overload, a):
    x, table = a.hidden_states, a.expert_routing_table
    _require(x.dim() == 2 and table.dim() == 2 and len(table) == len(x), "shapes are [T, H] and [T, K]")
    _require(table.shape == a.router_weights.shape, "one weight for each id")
    _require(table.dtype == torch.int64, "ids are int64")
    _require(table.min() >= 0, "negative ids are unspecified")
    _require(a.router_weights.dtype == _out(overload, x), "router weights have the activation dtype")
    known = ("silu", "gelu", "relu", *["relu2"] * hasattr(a, "is_gated"))
    _require(getattr(a, "activation", "silu") in known, "unknown activation")
    _require(not getattr(a, "chunk_size", 0) or a.total_experts > 0, "chunk_size needs total_experts")
    lists = [value for value in vars(a).values() if isinstance(value, list)]
    _require({len(each) for each in lists} == {a.experts_max - a.experts_min + 1}, "a tensor for each expert")
    for weight in [each for name in ("w12", "w1", "w2", "w3") for each in getattr(a, name, ())]:
        _require(weight.dim() == 2, "weights are matrices")
        _require(weight.dtype == (FP8 if _takes_fp8(overload) else x.dtype), "wrong weight dtype")
        _require(weight.dtype != FP8 or weight.float().abs().max() <= chip.fp8_max, "FP8 beyond the range")
    if _takes_fp8(overload):
        scales = [each[0] for name, each in vars(a).items() if name.startswith("d_scale_w")]
        _require(len({each.dim() > 0 for each in scales}) == 1, "scales are for each row, or none is")
        _require(x.dtype == (torch.bfloat16 if "blockwise" in overload else FP8), "wrong activation dtype")


def _matrix(a, name, e):
    weight = getattr(a, name)[e].float()
    scale = getattr(a, f"d_scale_{name}", {e: torch.tensor(1.0)})[e]
    if hasattr(a, "block_size"):
        grid = tuple(-(-side // a.block_size) for side in weight.shape)
        _require(scale.shape == grid and scale.dtype == torch.bfloat16, "block scales are a bf16 grid")
        blocks = torch.kron(scale.float().contiguous(), torch.ones(a.block_size, a.block_size))
        weight, scale = weight * blocks[: weight.shape[0], : weight.shape[1]], torch.tensor(1.0)
    weight = weight.T if a.permuted_weights else weight
    _require(scale.shape in ((), (weight.shape[1],), (1, weight.shape[1])), "scales are scalar or [out]")
    return weight * scale


def _expert(overload, a, x, e, in_graph):
    projected = torch.cat([x @ _matrix(a, name, e) for name in ("w12", "w1", "w2") if hasattr(a, name)], 1)
    if overload.startswith("bias"):
        projected = projected + a.w12_bias[e]
        gate, up = projected[:, ::2].clamp(max=a.limit), projected[:, 1::2].clamp(-a.limit, a.limit)
        middle = (up + 1) * gate * torch.sigmoid(a.alpha * gate)
    else:
        gate, up = projected.chunk(2, 1) if getattr(a, "is_gated", True) else (projected, 1)
        options = {"approximate": "tanh"} if a.activation == "gelu" and in_graph else {}
        middle = (
            gate.relu() ** 2 if a.activation == "relu2" else getattr(F, a.activation)(gate, **options)
        ) * up
    if hasattr(a, "d_scale_intermediate_hidden_states"):
        scale = a.d_scale_intermediate_hidden_states[e]
        middle = _to_fp8(middle / scale).float() * scale if in_graph else _to_fp8(middle * scale).float()
    elif overload.endswith("dynamic"):
        scale = middle.abs().amax(1, keepdim=True).clamp(min=1e-20) / chip.fp8_max
        middle = _to_fp8(middle / scale).float() * scale
    out = middle @ _matrix(a, "w3", e)
    return out + a.w3_bias[e] if overload.startswith("bias") else out
