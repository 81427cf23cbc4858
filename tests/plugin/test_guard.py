import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from triton.compiler.errors import CompilationError
from vllm.v1.worker import workspace

from tests.real_vllm import Block, on_plugin, step
from tests.samples import assert_close
from tests.samples import by_phase as Plan
from vllm_moe_plugin.integrations.vllm import startup
from vllm_moe_plugin.integrations.vllm.upstream import rival as upstream
from vllm_moe_plugin.ops.backends.prepared import BACKENDS
from vllm_moe_plugin.ops.backends.triton import TritonBackend, launches
from vllm_moe_plugin.ops.measure import contest
from vllm_moe_plugin.ops.measure.timing import Timing
from vllm_moe_plugin.plan import trial, verdicts
from vllm_moe_plugin.plan.layer import PreparedLayer
from vllm_moe_plugin.plan.plan import strictest
from vllm_moe_plugin.runners.host import Host
from vllm_moe_plugin.settings import PluginError


def does_not_compile(*_):
    raise CompilationError(None, None, "no such instruction")


BREAKAGES = {
    "zeros": lambda run, bound, x, weights, ids: torch.zeros_like(x),
    "doubled scale": lambda run, bound, x, weights, ids: run(bound, x, 2 * weights, ids),
    "swapped experts": lambda run, bound, x, weights, ids: run(bound, x, weights, ids ^ 1),
    "compile error": does_not_compile,
}


@pytest.fixture
def break_kernel(monkeypatch):
    """As on a GPU, `auto` means Triton."""
    monkeypatch.setattr(Host, "backends", ("triton", "torch"))
    monkeypatch.setattr(TritonBackend, "can_fuse", lambda *_: False)  # test_block.py breaks the fused kernels
    right = launches.BoundExperts.__call__

    def install(name, when=lambda tokens: True):
        def run(bound, x, weights, ids, **rest):
            out = right(bound, x, weights, ids, **rest)  # which may also route
            return BREAKAGES[name](right, bound, x, weights, ids) if when(len(x)) else out

        monkeypatch.setattr(launches.BoundExperts, "__call__", run)

    return install


@pytest.mark.parametrize("name", BREAKAGES)
def test_a_broken_kernel_leaves_the_layer_to_upstream(config, break_kernel, name, log):
    break_kernel(name)
    block = Block(config)
    x = block.tokens(5)
    with step(config):
        upstreams = block(x)
        assert on_plugin(block.adopted()) == [False]
        assert torch.equal(block(x), upstreams)
    assert len(log) == 2 and ("no such instruction" if "error" in name else "experts are wrong") in log[1]


def test_a_broken_router_is_caught(config, monkeypatch, log):
    right = PreparedLayer.route
    monkeypatch.setattr(PreparedLayer, "route", lambda layer, logits: right(layer, logits.roll(1, 1)))
    assert on_plugin(Block(config).adopted()) == [False] and "router is wrong" in log[1]


def test_a_fault_at_prefill_costs_only_that_range(config, break_kernel, log):
    break_kernel("zeros", when=lambda tokens: tokens > 64)
    block = Block(config).adopted()
    assert on_plugin(block) == [True] and "left to vLLM at prefill" in log[1]
    few, many = block.tokens(64), block.tokens(65)
    assert_close(block(few), block.expected(few))  # upstream would need a forward context
    with step(config):
        assert_close(block(many), block.expected(many))


@pytest.mark.parametrize("how", ["flag", "setting"])
def test_when_asked_for_a_wrong_result_stops_start_up(config, break_kernel, how, monkeypatch):
    break_kernel("doubled scale")
    monkeypatch.setenv("VLLM_MOE_PLUGIN_BACKEND", "triton" if how == "setting" else "auto")
    with pytest.raises(PluginError, match=r"layers.0.mlp.experts: .* wrong at 1 tokens \(error 1, limit"):
        Block(config).adopted(required=how == "flag")


def test_when_upstream_cannot_run_the_layer_either_torch_does_or_start_up_stops(
    config, break_kernel, monkeypatch
):
    break_kernel("compile error")
    monkeypatch.setattr(upstream.Upstream, "run", does_not_compile)
    block = Block(config).adopted()
    x = block.tokens(5)
    assert block.experts._moe_plugin.plan.backend == "torch"
    assert_close(block(x), block.expected(x))
    monkeypatch.setattr(type(BACKENDS["torch"]), "prepare", does_not_compile)
    monkeypatch.setattr(verdicts, "recall", lambda _: None)
    with pytest.raises(PluginError, match=r"no such instruction.*vLLM cannot run this layer here either"):
        Block(config).adopted()


@pytest.fixture
def timed(monkeypatch):
    """Times as an accelerator might report them: ours over upstream's, at decode and at prefill."""

    def install(decode, prefill):
        def side_by_side(calls, *_, **__):
            ratio = decode if len(calls[0][0].args[-1].x) <= 64 else prefill
            return [Timing(ratio, 0, 0), Timing(1, 0, 0)][: len(calls)]

        monkeypatch.setattr(Host, "can_time", lambda *_: True)
        monkeypatch.setattr(contest, "time_side_by_side", side_by_side)

    return install


@pytest.mark.parametrize(
    ("ratios", "kept"),
    [((0.7, 1.02), (True, True)), ((0.7, 1.3), (True, False)), ((1.3, 1.3), (False, False))],
)
def test_a_slower_kernel_is_declined(config, timed, ratios, kept, log):
    timed(*ratios)
    for _ in ("cold", "cached"):
        layer = Block(config).adopted(required=True).experts._moe_plugin
        assert (layer.serves(torch.empty(1, 64)), layer.serves(torch.empty(99, 64))) == kept
    assert all(kept) or "takes 1.30 times as long" in log[1]


@pytest.mark.parametrize("is_timed", [False, True])
def test_when_upstream_disagrees_the_layer_stays_there(config, timed, monkeypatch, log, is_timed):
    if is_timed:
        timed(0.5, 0.5)
    monkeypatch.setattr(upstream.Upstream, "run", lambda runner, batch: batch.x)
    for _ in ("first start", "restart"):
        assert on_plugin(Block(config).adopted()) == [False]
        assert "left to vLLM: vLLM's result differs from the plugin's" in log[-1]


def test_an_upstream_that_is_known_to_be_wrong_is_no_rival(config, timed, monkeypatch):
    timed(2, 2)
    monkeypatch.setattr(upstream.Upstream, "run", lambda runner, batch: batch.x)
    monkeypatch.setattr(upstream, "known_fault", lambda _: "it returns its input")
    assert on_plugin(Block(config).adopted()) == [True]


@pytest.fixture
def trials(monkeypatch):
    sizes, check = [], trial.Trial.check
    monkeypatch.setattr(
        trial.Trial, "check", lambda self, batch: sizes.append(len(batch.x)) or check(self, batch)
    )
    return sizes


def test_one_trial_for_each_record_and_none_once_cached(config, trials, monkeypatch):
    model = torch.nn.ModuleList([Block(config), Block(config), Block(config, width=48)])
    startup.adopt(model, config)
    assert trials == [1, 24, 72] * 2
    startup.adopt(model, config)
    assert len(trials) == 6 and on_plugin(model) == [True] * 3
    monkeypatch.setattr(verdicts, "versions", lambda: {"triton": "9"})
    startup.adopt(model, config)
    assert len(trials) == 12


def test_the_guard_leaves_no_trace(config, timed):
    timed(1, 1)
    block = Block(config)
    weights = {name: tensor.clone() for name, tensor in block.state_dict().items()}
    before = torch.get_rng_state().tolist(), random.getstate(), workspace._manager
    assert on_plugin(block.adopted()) == [True]
    assert (torch.get_rng_state().tolist(), random.getstate(), workspace._manager) == before
    torch.testing.assert_close(block.state_dict(), weights, rtol=0, atol=0)


def test_weights_that_give_no_reference_are_left_alone(config, log):
    block = Block(config)
    block.layer.w2_weight[:] = torch.nan
    assert on_plugin(block.adopted()) == [False] and "no finite reference" in log[1]


def test_ranks_settle_on_the_strictest_plan():
    fine, slow = Plan("triton"), Plan("triton", "slower", prefill=False, by_choice=True)
    wrong = Plan("triton", "wrong", decode=False, wrong=True)
    assert strictest([fine, slow]) == strictest([slow, fine]) == slow
    assert strictest([slow, fine, wrong]) == Plan(None, "wrong", False, False, wrong=True)


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"\xff{",
        b"[]",
        pytest.param(b"[" * 100_000, id="deep"),
        b'{"format": "vllm-moe-plugin verdicts", "version": 1, "verdicts": [1]}',
    ],
)
def test_a_damaged_cache_is_rebuilt(cache, damage, log):
    cache.mkdir()
    verdicts.verdict_path().write_bytes(damage)
    assert verdicts.recall("key") is None
    verdicts.remember("key", Plan("triton"))
    assert verdicts.recall("key") == Plan("triton") and "rebuilding it" in log[0]


@pytest.mark.parametrize(
    ("old", "new"), [('"triton"', '"tritom"'), ('"BLOCK_K": ', '"BLOCK_K": 3'), ('"last": 1,', '"last": 2,')]
)
def test_a_verdict_that_no_race_could_give_is_made_again(config, trials, monkeypatch, old, new):
    monkeypatch.setattr(Host, "backends", ("triton", "torch"))
    Block(config).adopted()
    whole = verdicts.verdict_path().read_text()
    verdicts.verdict_path().write_text(whole.replace(old, new))
    assert on_plugin(Block(config).adopted()) == [True]
    assert trials == [1, 24, 72] * 2 and verdicts.verdict_path().read_text() == whole


def test_the_oldest_verdicts_go(monkeypatch):
    monkeypatch.setattr(verdicts, "MOST", 2)
    for key in "abc":
        verdicts.remember(key, Plan(None, key))
    assert [verdicts.recall(key) for key in "abc"] == [None, Plan(None, "b"), Plan(None, "c")]


def test_a_cache_that_cannot_be_written_stops_nothing(config, cache, log):
    cache.touch()
    assert on_plugin(Block(config).adopted()) == [True] and "not cached" in log[0]


def test_a_draft_in_another_workspace_lane_is_timed(config, timed, monkeypatch, log):
    run = upstream.Upstream.run

    def with_a_workspace(*given):
        workspace.current_workspace_manager().get_simultaneous(((4,), torch.float32))
        return run(*given)

    timed(0.5, 0.5)
    monkeypatch.setattr(upstream.Upstream, "run", with_a_workspace)
    with workspace.use_workspace_lane(1):
        Block(config).adopted()
    assert "timed beside vLLM" in log[1]


def test_a_newer_cache_is_left_whole(cache, log):
    cache.mkdir()
    verdicts.verdict_path().write_text(
        newer := json.dumps({"format": verdicts.KIND, "version": verdicts.VERSION + 1})
    )
    verdicts.remember("key", Plan("triton"))
    assert verdicts.verdict_path().read_text() == newer and "not cached" in log[0]


def test_writers_at_once_lose_nothing():
    keys = [str(number) for number in range(24)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: verdicts.remember(key, Plan(None, key)), keys))
    assert [verdicts.recall(key) for key in keys] == [Plan(None, key) for key in keys]
