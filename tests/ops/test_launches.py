"""What a call costs a GPU before any arithmetic: launches, scratch memory and idle compute units."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpreterBuilder

from tests.samples import sample
from tests.stand_ins.card import run_as_on
from vllm_moe_plugin.ops import Routing, route, run_experts
from vllm_moe_plugin.ops.backends.plan import Plan
from vllm_moe_plugin.ops.backends.prepared import BACKENDS, PreparedExperts
from vllm_moe_plugin.ops.backends.routers import BoundRouter
from vllm_moe_plugin.ops.backends.triton import cards, launches
from vllm_moe_plugin.ops.backends.triton import launch as launcher
from vllm_moe_plugin.ops.backends.triton.cards import PROFILES
from vllm_moe_plugin.ops.backends.triton.tiles import default_tiles
from vllm_moe_plugin.ops.measure.samples import MODELS, Sampler, in_format
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.ops.spec import Work as Layer
from vllm_moe_plugin.tools.audit.offline import meta_launches


class Work(TorchDispatchMode):
    """Records launches in place of running them. Any torch operation but a view or `empty` is one too."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.launches, self.allocated = [], []
        monkeypatch.setattr(
            launcher, "run", lambda these, _: self.launches.extend(each.name for each in these)
        )

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "vllm_moe":
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)
        out = op(*args, **kwargs or {})
        if "empty" in op.name():
            self.allocated.append(out.nbytes)
        elif not op.is_view:
            self.launches.append(op.name())
        return out


def full_size(shape, tokens):
    sampler = Sampler("meta")
    return sampler.normal(tokens, shape.hidden, dtype=torch.bfloat16), sampler.experts(shape)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
@pytest.mark.parametrize("format", ["bf16", "fp8", "fp8_block128", "Q4_K"])
@pytest.mark.parametrize("tokens", [1, 2, 4, 16, 64, 512])
def test_launches_after_the_gate(arch, format, tokens, monkeypatch):
    profile, (shape, routing) = PROFILES[arch], MODELS["deepseek-v3-tp8"]
    x, experts = full_size(in_format(shape, format, profile.fp8), tokens)
    logits, bias = torch.empty(tokens, 256, device="meta"), torch.empty(256, device="meta")
    prepared = PreparedExperts(
        experts, Plan.of(BACKENDS["triton"], Layer.of(experts, 8, x.dtype), profile)
    ).ready()
    with Work(monkeypatch) as work:
        BoundRouter(BACKENDS["triton"], routing).joined_with(prepared, x, logits, bias)
    rounded = arch == "gfx942" and "fp8" in format and tokens > 64
    assert [name for name in work.launches if name != "quantize"][-3:] == (
        ["router", "vector_up", "vector_down"] if tokens <= 2 else ["grouped_up", "grouped_down", "sum_slots"]
    )
    assert len(work.launches) == {1: 3, 2: 3, 4: 4, 16: 4, 64: 5, 512: 9 if rounded else 7}[tokens]


def scratch_bytes(shape, tokens, monkeypatch):
    x, experts = full_size(shape, tokens)
    weights = torch.empty(tokens, shape.top_k, device="meta")
    ids = weights.int()
    monkeypatch.setattr(cards, "profile_of", lambda _: PROFILES["gfx942"])
    with Work(monkeypatch) as work:
        run_experts(x, experts, weights, ids, "triton")
    return sum(work.allocated[1:]) / work.launches.count(work.launches[-1])  # each piece frees its own


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("format", ["bf16", "fp8_block128"])
@pytest.mark.parametrize("tokens", [1, 4, 64, 512, 8192])
def test_scratch_is_no_more_than_vllms(model, format, tokens, monkeypatch):
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    shape = in_format(MODELS[model][0], format, PROFILES["gfx942"].fp8)
    sizes = tokens, 2 * shape.width, shape.hidden, shape.top_k, shape.experts, shape.experts
    *workspaces, _ = TritonExperts.workspace_shapes(TritonExperts, *sizes, None, MoEActivation.SILU)
    assert 0 < scratch_bytes(shape, tokens, monkeypatch) <= 2 * sum(map(math.prod, workspaces))


def test_scratch_is_bounded_for_long_prefills(monkeypatch):
    shape, most = MODELS["deepseek-v3-tp8"][0], launches.MAX_TOKENS
    assert scratch_bytes(shape, 8 * most, monkeypatch) == scratch_bytes(shape, most, monkeypatch)


@pytest.mark.parametrize("arch", PROFILES)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("tokens", [1, 4, 16, 64])
def test_decode_gives_every_compute_unit_work(arch, model, tokens):
    profile, (shape, routing) = PROFILES[arch], MODELS[model]
    hit = len(route(torch.randn(tokens, shape.experts), routing)[1].unique())
    tiles = default_tiles(shape, tokens, profile)
    if tiles.form == "vector":
        working = [math.prod(each.grid) for each in meta_launches(shape, tokens, tiles, profile)]
    else:
        working = [
            hit * shape.up.outputs // tiles.up.BLOCK_N,
            hit * shape.hidden // tiles.down.BLOCK_N * tiles.down.split_k,
        ]
    assert min(working) >= profile.compute_units


@pytest.mark.parametrize("tokens", [2, 12])
def test_decode_reads_a_shared_expert_once(tokens, monkeypatch):
    x, experts, *_ = sample(tokens, 8, 64, 32)
    table, read, load = experts.down, [], InterpreterBuilder.create_masked_load

    def counted(builder, pointers, mask, *rest):
        inside = (pointers.data >= table.data_ptr()) & (pointers.data < table.data_ptr() + table.nbytes)
        read.append(len(set(pointers.data[inside & mask.data].tolist())))
        return load(builder, pointers, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted)
    run_as_on("gfx1151", x, experts, *route(torch.randn(tokens, 8) + 9 * (torch.arange(8) < 2), Routing(2)))
    assert sum(read) == 2 * table[0].numel()


@pytest.mark.parametrize("arch", PROFILES)
@pytest.mark.parametrize("tokens", [64, 8192, launches.MAX_TOKENS])
@pytest.mark.parametrize("shape", [in_format(Shape(8, 32, 32, 8), "Q4_0"), Shape(1024, 16384, 32768, 32)])
def test_grids_stay_within_the_launch_limits(arch, tokens, shape):
    """It fails if a launch grid passes its limit."""
    profile = PROFILES[arch]
    for launch in meta_launches(shape, tokens, default_tiles(shape, tokens, profile), profile):
        threads = launch.grid[0] * launch.arguments["num_warps"] * profile.wave
        assert threads < 2**32 and max(launch.grid[1:], default=1) <= 65535
