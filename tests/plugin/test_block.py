"""The whole block in real vLLM models: what is fused, and what stays vLLM's."""

import copy
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from tests.families import QWEN3_5, build
from tests.ranks import on_ranks
from tests.real_vllm import load, runners_of, step
from tests.samples import assert_close
from vllm_moe_plugin.integrations.vllm.startup import adopt
from vllm_moe_plugin.ops.backends.triton import block as fused_kernels
from vllm_moe_plugin.ops.backends.triton import launch
from vllm_moe_plugin.ops.measure import contest
from vllm_moe_plugin.ops.measure.timing import Timing
from vllm_moe_plugin.runners import Host

pytestmark = pytest.mark.seam
FUSED = ["gate_and_route", "vector_up", "vector_down"]


class Pair:
    """One MoE block in vLLM, and its twin in transformers."""

    def __init__(self, family, folder, layers=1, **options):
        theirs = build(family, **(QWEN3_5 if "qwen3_5" in family else {"num_hidden_layers": layers}))
        theirs.save_pretrained(folder)
        if torch.distributed.is_initialized():
            torch.distributed.barrier()  # only the first rank writes
        self.model, self.config = load(folder, **options)
        self.theirs = next(each for each in theirs.modules() if "experts" in each._modules)
        self.runner = runners_of(self.model)[0]
        self.ours = next(each for each in self.model.modules() if self.runner in each.children())

    def launches(self, tokens=1, factor=1):
        """Compare the two, and return our launches: their names, and whether they had the shared expert."""
        x = torch.randn(tokens, 64)
        with step(self.config), launch.recorded() as launches:
            out = self.ours(x.clone())
        expected = self.theirs(x[None])
        assert_close(
            out, factor * (expected[0] if isinstance(expected, tuple) else expected).reshape(x.shape)
        )
        return [each.name for each in launches], any(each.shared for each in launches)

    def adopt(self):
        with step(self.config):
            adopt(self.model, self.config)


@pytest.fixture
def pair(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MOE_PLUGIN_BACKEND", "triton")
    return lambda family="deepseek_v3", **options: Pair(family, tmp_path, **options)


@pytest.mark.parametrize(
    ("family", "shared"),
    [("qwen3_5_moe_text", True), ("deepseek_v3", True), ("gpt_oss", False), ("granitemoe", False)],
)
def test_decode_is_fused_and_prefill_is_not(pair, family, shared):
    block = pair(family)
    assert block.launches(1) == (FUSED, shared)
    assert block.launches(20) == (["gate_and_route", "grouped_up", "grouped_down", "sum_slots"], shared)
    names, has_shared = block.launches(70)
    assert names[0] == "router" and not has_shared


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_a_gate_with_a_hook_is_called_exactly_once(pair, family, when, log):
    block, calls = pair(family), []
    gate = block.ours.router if family == "gpt_oss" else block.ours.gate
    gate.register_forward_hook(lambda *_: calls.append(1))
    if when == "before":
        block.adopt()
        assert log[-1].endswith("leave the gate to vLLM: it has a hook")
    names, has_shared = block.launches()
    assert names[0] == "router" and calls == [1]
    assert has_shared == ((family, when) == ("deepseek_v3", "before"))


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_shared_expert_with_a_hook_stays_vllms(pair, when):
    block = pair("qwen3_5_moe_text")
    for shared in (block.ours.shared_expert, block.theirs.shared_expert):
        shared.act_fn.register_forward_hook(lambda module, inputs, output: 3 * output)
    if when == "before":
        block.adopt()
    names, has_shared = block.launches()
    assert not has_shared and (names == FUSED) == (when == "before")


def test_a_shared_expert_that_computes_something_else_stays_vllms(pair, monkeypatch, log):
    block = pair()
    for kind in (type(block.ours.shared_experts), type(block.theirs.shared_experts)):
        monkeypatch.setattr(kind, "forward", lambda self, x, plain=kind.forward: 2 * plain(self, x))
    block.adopt()
    assert "leave the shared expert to vLLM: its result differs by" in log[-1]
    assert block.launches() == (FUSED, False)


def test_a_replaced_gate_is_the_one_that_runs(pair):
    block = pair()
    block.runner.gate = block.ours.gate = copy.copy(block.ours.gate)
    for gate in (block.ours.gate, block.theirs.gate):
        gate.weight.data = gate.weight.flip(0)
    assert block.launches()[0][0] == "router"


def test_new_tensors_are_read_and_still_fused(pair):
    """A reload may put other tensors under the same names."""
    block = pair()
    block.launches()
    for side in (block.ours, block.theirs):
        side.gate.weight = torch.nn.Parameter(side.gate.weight.flip(0), False)
        down = side.shared_experts.down_proj
        down.weight = torch.nn.Parameter(-2 * down.weight, False)
    assert block.launches() == (FUSED, True)


def test_a_wrong_fused_kernel_leaves_the_unfused_one(pair, monkeypatch, log):
    block, right = pair(), fused_kernels.BoundBlock.__call__

    def without_the_shared_expert(bound, *inputs):
        bound.shared = None
        return right(bound, *inputs)

    monkeypatch.setattr(fused_kernels.BoundBlock, "__call__", without_the_shared_expert)
    monkeypatch.setenv("VLLM_MOE_PLUGIN_CACHE", str(block.config.model_config.model) + "/another")
    block.adopt()
    assert any("one candidate is dropped: the plugin's experts are wrong" in line for line in log)
    assert block.launches() == (["router", "vector_up", "vector_down"], False)


@pytest.mark.parametrize("winner", ["fused", "unfused", "vllm"])
def test_whole_blocks_are_raced_on_layers_that_take_turns(pair, monkeypatch, winner):
    block, seen = pair(layers=2), {}
    gates = [runner.gate for runner in runners_of(block.model)]
    called = []
    for kind in (type(gates[0]), type(block.ours.shared_experts)):
        monkeypatch.setattr(kind, "forward", lambda it, x, run=kind.forward: called.append(it) or run(it, x))

    def time_of(calls, graphed):
        called.clear()
        with launch.recorded() as launches:
            for call in calls[:2]:
                call()
        way = "fused" if launches and launches[0].name == FUSED[0] else "unfused" if launches else "vllm"
        tables = {each.gemm.stage.matrix.data.data_ptr() for each in launches if each.gemm}
        seen[way] = len(set(called)), len(tables), graphed
        return Timing(1 if way == winner else 2, 0, 0)

    monkeypatch.setattr(Host, "can_time", lambda _: True)
    monkeypatch.setattr(Host, "caches_weights", True)
    monkeypatch.setattr(
        contest, "time_side_by_side", lambda runs, *_, graphed: [time_of(r, graphed) for r in runs]
    )
    block.adopt()
    # Two layers' gates and shared experts, or two layers' two tables; and no graph, as the engine is eager.
    assert seen == {"fused": (0, 4, False), "unfused": (4, 4, False), "vllm": (4, 0, False)}
    expected = {"fused": FUSED, "unfused": ["router", *FUSED[1:]], "vllm": []}
    assert block.launches()[0] == expected[winner]


def test_fp16_keeps_vllms_guard_against_overflow(pair):
    """It divides the shared result in place of multiplying the routed one, as DeepSeek's layer expects."""
    block = pair(dtype="float16")
    x = torch.randn(3, 64).half()
    runner = block.runner
    runner.routed_scaling_factor = 2.5
    if hasattr(runner, "routed_scale_mode"):
        runner.routed_scale_mode = type(runner.routed_scale_mode).OUTPUT_FP16_GUARD
    block.adopt()
    with step(block.config), launch.recorded() as launches:
        fused = block.ours(x.clone())
        runner._moe_plugin = None
        assert_close(fused, block.ours(x.clone()))
    assert launches[2].shared.stage.SCALE.value == 0.4


def test_ranks_sum_to_transformers_block(tmp_path):
    on_ranks(2, rank_of_two, tmp_path)


def rank_of_two(folder):
    os.environ["VLLM_MOE_PLUGIN_BACKEND"] = "triton"
    for family, expert_parallel in (("qwen3_5_moe_text", False), ("deepseek_v3", True)):
        own = f"{folder}/{family}"
        block = Pair(family, own, tensor_parallel_size=2, enable_expert_parallel=expert_parallel)
        torch.manual_seed(5)
        assert block.launches(1) == (FUSED, True) and block.launches(6)[1]


def test_one_token_meets_the_objects_that_the_architecture_page_lists(pair, monkeypatch):
    block = pair("qwen3_5_moe_text")
    x = torch.randn(1, 64)
    met = set()

    def note_the_object(frame, event, _):
        is_ours = frame.f_globals.get("__name__", "").startswith("vllm_moe_plugin")
        if event == "call" and is_ours and "self" in frame.f_locals:
            found = frame.f_locals["self"]
            met.add("PluginRunner" if found is block.runner else type(found).__name__)

    with step(block.config):
        block.ours(x)
        monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: None)  # a card runs no Python there
        sys.setprofile(note_the_object)
        try:
            block.ours(x)
        finally:
            sys.setprofile(None)
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    listed = re.findall(r"^\| `(\w+)` \|", page.partition("## One token")[2], re.MULTILINE)
    assert met == set(listed) and len(listed) <= 12
