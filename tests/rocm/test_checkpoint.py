"""Every layer is compared with its checkpoint, and served as the checkpoint means it."""

import contextlib
import os
import random
import re
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts

from tests.producers import INT8, PRODUCERS, gptq, grouped, modelopt_nvfp4, mxfp4, quark, quark_int8
from tests.quantised import FP8_LAYOUTS
from tests.rocm.layers import Checkpoint, Layer, on_rank
from tests.samples import assert_close
from vllm_moe_plugin.integrations.vllm.loading import stored
from vllm_moe_plugin.integrations.vllm.loading.checkpoint.mismatch import Mismatch
from vllm_moe_plugin.integrations.vllm.upstream.describe import experts_of
from vllm_moe_plugin.ops import Routing, route, run_experts

pytestmark = pytest.mark.xdist_group("gfx942")


def swapped(load, layer, param, tensor, name, shard, expert):
    return load(param, tensor, name, dict(w1="w3", w3="w1").get(shard, shard), expert)


def shifted(load, layer, param, tensor, name, shard, expert):
    """Where one scale covers the matrix, the next is another matrix's. Here that is half as large."""
    if name.partition("_")[2] in stored.SCALES:
        moved = tensor.flatten().view(torch.uint8).roll(tensor.element_size()) if tensor.numel() > 1 else None
        tensor = tensor / 2 if moved is None else moved.view(tensor.dtype).view(tensor.shape)
    return load(param, tensor, name, shard, expert)


def another_ranks(load, layer, *given):
    with mock.patch.object(layer.moe_config.moe_parallel_config, "tp_rank", 0), on_rank(0, 2):
        return load(*given)


def skipped(load, layer, param, tensor, name, shard, expert):
    """Of an expert that is not sampled."""
    unsampled = min({0, 1, 2} - set(layer.watch.turns))
    if not (shard == "w3" and expert == unsampled and name.partition("_")[2] in stored.DATA):
        load(param, tensor, name, shard, expert)


@contextlib.contextmanager
def broken(breakage):
    right = RoutedExperts.weight_loader

    def weight_loader(layer, param, loaded_weight, weight_name, shard_id, expert_id, return_success=False):
        load = right.__get__(layer)
        return breakage(load, layer, param, loaded_weight, weight_name, shard_id, expert_id)

    with mock.patch.object(RoutedExperts, "weight_loader", weight_loader):
        yield


def second_rank(producer):
    with on_rank(1, 2) as parallel:
        options = dict(experts=3, width=256, parallel=parallel)
        return (
            Checkpoint(*PRODUCERS[producer][1:], **options)
            if producer in PRODUCERS
            else Layer(producer, **options)
        )


@pytest.mark.parametrize("producer", [*PRODUCERS, *FP8_LAYOUTS, "bf16"])
def test_a_broken_loader_stops_start_up(on_rocm, producer):
    on_rocm("gfx942", stops_start_up, producer)


def stops_start_up(producer):
    second_rank(producer)
    for breakage in (swapped, another_ranks, skipped, *([] if producer == "bf16" else [shifted])):
        named = (
            r"w13_\w+ of expert \d was never written"
            if breakage is skipped
            else r"experts\.\d\.\w+_proj\.\w+ .*error of"
        )
        with (
            broken(breakage),
            pytest.raises(Mismatch, match=rf"layers\.0\.mlp\.experts does not equal.*{named}"),
        ):
            second_rank(producer)


def sum_of_ranks(scheme, pack, ranks, ep=False, **options):
    """Through the plain decoder of what the kernels will read. Other tests hold the kernels to that."""
    torch.manual_seed(1)
    x, logits, total = torch.randn(6, 256), torch.randn(6, options.get("experts", 2)), 0
    for rank in range(ranks):
        with on_rank(rank, ranks, ep) as parallel:
            block = Checkpoint(scheme, pack, parallel=parallel, **options)
        padded = torch.nn.functional.pad(x, (0, block.layer.moe_config.hidden_dim - 256))
        total += run_experts(padded, experts_of(block.layer), *route(logits, Routing(2)), "reference")[
            :, :256
        ]
    assert_close(total.bfloat16(), block.expected(x, logits))
    return block


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(each, marks=pytest.mark.slow) for each in range(4, 40))]
)
def test_any_producer_and_sharding_is_right_or_refused(on_rocm, seed):
    assert on_rocm("gfx942", right_or_refused, seed) >= 4


def right_or_refused(seed):
    """Returns how many were served."""
    draw, served = random.Random(seed), 0
    for _ in range(12):
        producer, group, ranks = (
            draw.choice(list(PRODUCERS)),
            draw.choice([32, 64, 128]),
            draw.choice([1, 2, 2, 3, 4]),
        )
        scheme, pack, step = grouped(producer, group)
        width, ep = step * draw.randint(1, 384 // step), draw.random() < 0.3
        case = f"{producer} in groups of {group}, {width} wide, on {ranks} ranks, EP {ep}"
        with mock.patch.object(Checkpoint, "_load", autospec=True, side_effect=Checkpoint._load) as read:
            try:
                sum_of_ranks(scheme, pack, ranks, ep, width=width, experts=5 if ep else 2)
                served += 1
            except (ValueError, NotImplementedError, AssertionError, RuntimeError) as error:
                assert not read.called and re.search(r"\d", str(error)), f"{case}: {error!r}"
    return served


@pytest.mark.parametrize(("width", "ranks"), [(96, 2), (352, 2), (1408, 8)])
@pytest.mark.parametrize("producer", ["Quark MXFP4", "store_dtype", "mxfp4"])
def test_mxfp4_whose_blocks_tp_would_split(on_rocm, producer, width, ranks):
    on_rocm("gfx942", split_blocks, producer, width, ranks)


def split_blocks(producer, width, ranks):
    scheme = PRODUCERS[producer][1] if producer in PRODUCERS else dict(quant_method="mxfp4")
    sum_of_ranks(scheme, mxfp4, ranks, width=width)


def test_nvfp4_with_a_global_scale_each_for_gate_and_up(on_rocm):
    on_rocm("gfx942", own_global_scales)


def own_global_scales():
    factors = iter([1, 2, 3] * 2)
    sum_of_ranks(PRODUCERS["ModelOpt NVFP4"][1], lambda matrix: modelopt_nvfp4(matrix, next(factors)), 1)


GPTQ_CASES = {
    "a rule for the group": ((4, 32, True), dict(group_size=128), 256),
    "a rule for fewer bits": ((8, 128, True), dict(bits=4), 256),
    "a rule for more bits": ((4, 128, True), dict(bits=8), 256),
    "a rule for symmetry": ((4, 64, True), dict(sym=False), 256),
    "a short last group": ((4, 128, False), {}, 192),
    "version 2": ((4, 64, False, "gptq_v2"), {}, 256),
}


@pytest.mark.parametrize("case", GPTQ_CASES)
@pytest.mark.parametrize("ranks", [1, 2])
def test_gptq(on_rocm, case, ranks):
    on_rocm("gfx942", gptq_is_served, case, ranks)


def gptq_is_served(case, ranks):
    (bits, group, symmetric, *version), rule, width = GPTQ_CASES[case]
    rules = {r"+:.*layers\.1\..*": dict(bits=2), r"+:.*layers\.0\..*_proj": rule}
    scheme = gptq(bits, group, symmetric, *version)[0] | (dict(dynamic=rules) if rule else {})
    pack = gptq(rule.get("bits", bits), rule.get("group_size", group), rule.get("sym", symmetric), *version)[
        1
    ]
    sum_of_ranks(scheme, pack, ranks, width=width)


def test_refused_by_name(on_rocm):
    on_rocm("gfx942", refused_by_name)


def refused_by_name():
    scheme, pack = gptq(4, 128, True)
    with on_rank(0, 1):
        with pytest.raises(ValueError, match=r"rules give .*up_proj and .*down_proj different bits"):
            Checkpoint(scheme | dict(dynamic={"+:.*down_proj": dict(bits=8)}), pack)
        with (
            mock.patch.dict(os.environ, VLLM_STRICT_QUANT_SCHEME="1"),
            pytest.raises(NotImplementedError, match="No MXFP4 MoE backend"),
        ):
            Checkpoint(*PRODUCERS["Quark MXFP4"][1:])


def test_static_int8_can_be_offloaded(on_rocm):
    on_rocm("gfx942", static_int8)


def static_int8():
    from tests.rocm.test_offload import loading

    def pack(matrix):
        tensors, values = quark_int8(matrix)
        return tensors | dict(input_scale=torch.tensor(0.03)), values

    class Offloaded(Checkpoint):
        def _load(self, expert, width):
            if expert == 0:
                with mock.patch.dict(os.environ, VLLM_MOE_PLUGIN_RESIDENT="0.99"):
                    own.make_room(self)
            return super()._load(expert, width)

    with on_rank(0, 1), loading() as own:
        block = Offloaded(quark(INT8, INT8 | dict(qscheme="per_tensor", is_dynamic=False)), pack)
    x, logits = block.batch_of(3)
    assert_close(
        run_experts(x, experts_of(block.layer), *route(logits, Routing(2))), block.expected(x, logits)
    )
