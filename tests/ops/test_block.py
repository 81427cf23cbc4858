"""The fused block beside transformers' own blocks, with every scratch tensor filled with NaN."""

import copy
import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeSparseMoeBlock
from triton.runtime.interpreter import interpreter_builder as builder

from ci.gpu_checks import poisoned_scratch
from vllm_moe_plugin.ops import Routing
from vllm_moe_plugin.ops.backends.base import new_arrivals
from vllm_moe_plugin.ops.backends.triton import launch
from vllm_moe_plugin.ops.backends.triton.block import BoundBlock
from vllm_moe_plugin.ops.backends.triton.cards import INTERPRETER, PROFILES
from vllm_moe_plugin.ops.backends.triton.projection import Projection
from vllm_moe_plugin.ops.backends.triton.tiles import can_fuse, offered_tiles
from vllm_moe_plugin.ops.block import Block, BlockShape, Gate
from vllm_moe_plugin.ops.checks import DTYPES
from vllm_moe_plugin.ops.formats import format_named
from vllm_moe_plugin.ops.measure.compare import row_error, tolerance
from vllm_moe_plugin.ops.measure.samples import Sampler, in_format
from vllm_moe_plugin.ops.spec import Shape

FORMATS = ["dense", "fp8", "fp8_block32", "int4_group32", "int8", "int4_group32_rdna3", "int4_exllama"]
FORMATS += ["mxfp4", "nvfp4", "Q4_0", "Q8_0", "Q4_K", "MXFP4"]


def decoded(experts):
    return [each.decode(slice(None), torch.float32) for each in experts.matrices]


class Case:
    """A random block, as each of some ranks holds its part, and as transformers holds the whole."""

    def __init__(self, seed, profile=INTERPRETER, family=None, ranks=None, format=None, hidden=None):
        self.choose, self.sampler, self.profile = random.Random(seed), Sampler("cpu", seed), profile
        pick = self.choose.choice
        self.family = family or ("qwen", "deepseek", "gpt-oss")[seed % 3]
        self.dtype = pick(["bf16", "bf16", "fp16", "fp32"])
        formats = [format or FORMATS[seed % len(FORMATS)], pick(FORMATS[:-2] if hidden else FORMATS)]
        self.format, self.shared_format = (self.dtype if each == "dense" else each for each in formats)
        self.ranks, self.is_ep = ranks or pick([1, 1, 2]), pick([False, True])
        self.hidden = hidden or self.size(self.format, self.shared_format)
        self.count, self.top_k = pick([8, 12, 72]), pick([1, 2, 3])
        self.routing = Routing(self.top_k, renormalize=True)
        self.bias, self.scale = None, 1.0
        if self.family == "deepseek":
            self.routing = Routing(self.top_k, "sigmoid", pick([False, True]), num_groups=4, top_groups=2)
            self.bias, self.scale = self.sampler.normal(self.count) / 10, 2.5
        gate_dtype = pick([DTYPES[self.dtype], torch.float32])
        gate_bias = self.sampler.normal(self.count, dtype=gate_dtype) if self.family == "gpt-oss" else None
        self.gate = Gate(self.rows(self.count, gate_dtype), gate_bias, torch.float32)
        self.shared_gate = self.rows(1, DTYPES[self.dtype]) if self.family == "qwen" else None
        width, shared_width = self.size(self.format), self.size(self.shared_format)
        self.parts = [self.part(rank, width, shared_width) for rank in range(self.ranks)]

    def size(self, *formats):
        """Often not a power of two, and for plain formats not even a multiple of 8."""
        group = {"int8": 128, "int4_exllama": 128, "fp8_block32": 32}
        unit = max(group.get(each, format_named(each).block_values) for each in formats)
        return (
            unit * self.choose.randint(1, 3 if unit < 256 else 1) if unit > 1 else self.choose.randint(20, 90)
        )

    def rows(self, count, dtype):
        return (self.sampler.normal(count, self.hidden) * self.hidden**-0.5).to(dtype)

    def table(self, count, width, format, **options):
        shape = in_format(Shape(count, self.hidden, width, 1, self.dtype), format)
        return self.sampler.experts(shape, **options)

    def part(self, rank, width, shared_width):
        count, options = self.count // (self.ranks if self.is_ep else 1), {}
        if self.is_ep:
            ids = torch.arange(self.count) - rank * count
            options["expert_map"] = ids.where((ids >= 0) & (ids < count), -1)
        if self.family != "gpt-oss":
            shared = self.table(1, shared_width, self.shared_format)
            block = Block(self.gate, shared, self.shared_gate, routed_scale=self.scale)
            return self.table(count, width, self.format, **options), block
        options["gate_up_bias"] = self.sampler.normal(count, 2 * width) / 4
        options["down_bias"] = self.sampler.normal(count, self.hidden) / 4
        return self.table(
            count, width, self.format, activation="swigluoai", interleaved=True, **options
        ), Block(self.gate)

    def bound(self, tokens, candidate=0, with_gate=True):
        """One for each rank."""
        found = []
        for experts, block in self.parts:
            block = block if with_gate else replace(block, gate=None)
            shape = Shape.of(experts, self.top_k, DTYPES[self.dtype])
            block_shape = BlockShape.of(block, DTYPES[self.dtype])
            offered = offered_tiles(shape, tokens, self.profile)
            tiles = [each for each in offered if can_fuse(each, shape, block_shape, tokens, self.profile)]
            arrivals = new_arrivals(torch.device("cpu"))
            found.append(
                BoundBlock(experts, block, self.routing, arrivals, shape, self.profile, tiles[candidate])
            )
        return found

    def tokens(self, count):
        return self.sampler.normal(count, self.hidden, dtype=DTYPES[self.dtype])

    def expected(self, x):
        return self.in_transformers()(x.float()[None])[0].reshape(x.shape)

    def joined(self, tables, is_ep, interleaved=False):
        """The ranks' tables as one: more experts under EP, and wider ones under TP."""
        ups, downs = zip(*map(decoded, tables), strict=True)
        if is_ep:
            return torch.cat(ups), torch.cat(downs)
        halves = ups if interleaved else [each.chunk(2, 1)[half] for half in (0, 1) for each in ups]
        return torch.cat(halves, 1), torch.cat(downs, 2)

    def in_transformers(self):
        tables = [experts for experts, _ in self.parts]
        up, down = self.joined(tables, self.is_ep, interleaved=self.family == "gpt-oss")
        sizes = dict(hidden_size=self.hidden, num_experts_per_tok=self.top_k, num_attention_heads=1)
        if self.family == "gpt-oss":
            sizes |= dict(num_local_experts=self.count, intermediate_size=down.shape[2])
            module = GptOssMLP(AutoConfig.for_model("gpt_oss", **sizes))
            down_biases = [each.down_bias for each in tables]
            state = {
                "router.weight": self.gate.weight,
                "router.bias": self.gate.bias,
                "experts.gate_up_proj": up.mT,
                "experts.down_proj": down.mT,
                "experts.gate_up_proj_bias": torch.cat(
                    [each.gate_up_bias for each in tables], int(not self.is_ep)
                ),
                "experts.down_proj_bias": torch.cat(down_biases) if self.is_ep else sum(down_biases),
            }
        else:
            shared_up, shared_down = self.joined([block.shared for _, block in self.parts], is_ep=False)
            state = {"gate.weight": self.gate.weight, "experts.gate_up_proj": up, "experts.down_proj": down}
            sizes |= dict(moe_intermediate_size=down.shape[2])
            if self.family == "qwen":
                config = AutoConfig.for_model("qwen3_5_moe_text", num_experts=self.count, **sizes)
                module, name = Qwen3_5MoeSparseMoeBlock(config), "shared_expert"
                state["shared_expert_gate.weight"] = self.shared_gate
            else:
                sizes |= dict(n_group=4, topk_group=2, routed_scaling_factor=2.5, num_key_value_heads=1)
                sizes |= dict(n_routed_experts=self.count, norm_topk_prob=self.routing.renormalize)
                module, name = DeepseekV3MoE(AutoConfig.for_model("deepseek_v3", **sizes)), "shared_experts"
                state["gate.e_score_correction_bias"] = self.bias
            matrices = zip(("gate", "up", "down"), (*shared_up[0].chunk(2), shared_down[0]), strict=True)
            for part, matrix in matrices:
                getattr(getattr(module, name), f"{part}_proj").weight.data = matrix
                state[f"{name}.{part}_proj.weight"] = matrix
        module.load_state_dict({name: tensor.float() for name, tensor in state.items()})
        return module.requires_grad_(False).eval()


def assert_equals_transformers(case, tokens, **options):
    x = case.tokens(tokens)
    logits = None if options.get("with_gate", True) else case.gate.logits(x)
    with poisoned_scratch():
        out = sum(bound(x, logits, case.bias, None).out.float() for bound in case.bound(tokens, **options))
    assert row_error(out, case.expected(x)) < tolerance(x.dtype)


@pytest.mark.parametrize(
    "seed", [*range(13), *(pytest.param(n, marks=pytest.mark.slow) for n in range(13, 78))]
)
def test_a_random_block_equals_transformers(seed):
    case = Case(seed)
    assert_equals_transformers(case, 1)
    assert_equals_transformers(case, case.choose.randint(2, 40), with_gate=seed % 4 > 0)


@pytest.mark.parametrize(
    ("arch", "format", "tokens", "candidate"),
    [("gfx942", "int4_group32", 1, 0), ("gfx942", "dense", 18, 0), ("gfx1100", "int4_group32_rdna3", 2, -1)],
)
def test_a_cards_own_tiles_equal_transformers(arch, format, tokens, candidate):
    """Many programs then share the gate and the shared expert, over several chiplets."""
    case = Case(3, PROFILES[arch], "qwen", ranks=1, format=format, hidden=128)
    assert_equals_transformers(case, tokens, candidate=candidate)


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_second_replay_is_as_right_as_the_first(tokens):
    """A graph makes the same launches on the same memory, with whatever the last replay left there."""
    case = Case(0, ranks=1)
    (bound,), x = case.bound(tokens), case.tokens(tokens)
    with poisoned_scratch():
        launches, result = bound.launches(x, None)
    for _ in range(3):
        x.copy_(case.tokens(tokens))
        launch.run(launches, x.device)
        assert row_error(result.out, case.expected(x)) < tolerance(x.dtype)
        assert torch.equal(result.out, bound(x, None, None, None).out)


def test_no_result_depends_on_which_program_comes_last(monkeypatch):
    case = Case(1, ranks=1)
    case.gate = Gate(case.rows(200, torch.float32), None, torch.float32)
    case.count, case.bias = 200, case.sampler.normal(200) / 10
    case.parts = [case.part(0, case.size(case.format), case.size(case.shared_format))]
    (bound,), x = case.bound(20), case.tokens(20)
    forwards = bound(x, None, case.bias, None)
    in_order = builder.set_grid_idx

    def backwards(*place):
        in_order(*(size - 1 - index for index, size in zip(place, builder.grid_dim, strict=True)))

    monkeypatch.setattr(builder, "set_grid_idx", backwards)
    with poisoned_scratch():
        assert all(map(torch.equal, bound(x, None, case.bias, None), forwards))


def test_padding_rows_choose_no_expert():
    case = Case(2, ranks=1)
    (bound,), x = case.bound(5), case.tokens(5)
    padding = torch.tensor([False, False, False, True, True])
    with poisoned_scratch():
        result = bound(x, None, None, padding)
    assert (result.ids[3:] == -1).all() and not result.out[3:].any()
    assert row_error(result.out[:3], case.expected(x[:3])) < tolerance(x.dtype)


@pytest.mark.parametrize("format", ["int4", "int4_exllama", "mxfp4", "nvfp4", "Q4_0", "Q4_K", "MXFP4"])
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_packed_dots_lose_nothing_to_fp16s_range(format, size):
    """One GEMM, so that only the result is rounded. A channel is 100,000 times the rest."""
    sampler = Sampler("cpu")
    table = sampler.experts(in_format(Shape(1, 256, 256, 1), format)).matrices[0]
    values = table.decode(0, torch.float64)
    x = sampler.normal(1, 256) * size
    x[0, 7] *= 1e5
    x = x.bfloat16()
    with launch.recorded() as launches:
        out = Projection(table, None, x.dtype, INTERPRETER)(x, torch.zeros(1, 1, dtype=torch.int32))
    assert launches[0].arguments["stage"].matrix.PAIR_GAP.value > 0
    exact, others = x.double() @ values.T, values[:, 7] == 0
    assert row_error(out, exact) < 2**-8
    if others.any():  # the rows that the outlier does not reach
        assert row_error(out[:, others], exact[:, others]) < 2**-7


def test_the_comparison_can_fail():
    case = Case(0, ranks=1)
    x = case.tokens(3)
    ((experts, block),) = case.parts
    for wrong in (dict(shared=None, shared_gate=None), dict(shared_gate=None), dict(routed_scale=2.0)):
        spoilt = copy.copy(case)
        spoilt.parts = [(experts, replace(block, **wrong))]
        assert row_error(spoilt.bound(3)[0](x, None, None, None).out, case.expected(x)) > 0.1
