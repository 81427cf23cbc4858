import pytest
import torch
from torch._dynamo.testing import CompileCounter

from tests.families import build
from tests.real_vllm import Block, load, on_plugin, runners_of, step
from tests.samples import assert_close, by_phase
from vllm_moe_plugin.ops import Routing, route
from vllm_moe_plugin.ops.backends.triton import launch
from vllm_moe_plugin.plan import guard
from vllm_moe_plugin.plan.plan import strictest

pytestmark = pytest.mark.seam


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


@pytest.fixture(params=["hpu", "triton"])
def backend(request, monkeypatch):
    if request.param == "hpu" and request.getfixturevalue("gaudi").device == "hpu":
        pytest.skip("these layers are built on the CPU")
    monkeypatch.setenv("VLLM_MOE_PLUGIN_BACKEND", request.param)
    return request.param


def call(runner, x, logits):
    return runner(x, x if logits is None else logits)


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3"])
def test_twelve_layers_share_one_graph_for_each_shape(family, backend, tmp_path):
    """It fails if each layer compiles afresh."""
    build(family, num_hidden_layers=12).save_pretrained(tmp_path)
    model, _ = load(tmp_path)
    runners, counter = runners_of(model), CompileCounter()
    assert on_plugin(model) == [True] * 12 and len({runner.layer_name for runner in runners}) == 12
    compiled = torch.compile(call, backend=counter, fullgraph=True, dynamic=False)
    sizes = [(1,), (2,), (8,), (64,), (2, 4)] if backend == "hpu" else [(1,), (1, 2)]
    for graphs, size in enumerate(sizes, 1):
        for place, runner in enumerate(runners):
            x = torch.randn(*size, 64)
            logits = None if runner.gate else torch.randn(*size, runner.router.global_num_experts)
            with torch._dynamo.config.patch(error_on_recompile=place > 0), torch.no_grad():
                out = compiled(runner, x, logits)
            if place in (0, 11):
                assert_close(out, call(runner, x, logits))
        assert counter.frame_count == graphs


def traced_once(block, x):
    """As vLLM's compiler runs a model: one trace, with the token count symbolic and no guards."""
    torch._dynamo.mark_dynamic(x, 0)
    counter = CompileCounter()
    options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    compiled = torch.compile(
        block, backend=lambda *graph, **_: counter(*graph), fullgraph=True, options=options
    )
    compiled(x)
    return compiled, counter


@pytest.fixture
def launched(monkeypatch):
    names, run = [], launch.run

    def record(launches, device):
        launches = list(launches)
        names.extend(each.name for each in launches)
        run(launches, device)

    monkeypatch.setattr(launch, "run", record)
    monkeypatch.setenv("VLLM_MOE_PLUGIN_BACKEND", "triton")
    return names


def custom(hidden_states, gating_output, topk, renormalize):
    return route(gating_output, Routing(topk))


@pytest.mark.parametrize("options", [{}, dict(custom_routing_function=custom)], ids=["ours", "custom router"])
def test_a_graph_traced_at_prefill_chooses_decode_kernels(config, launched, options):
    block = Block(config, **options).adopted()
    with step(config):
        compiled, counter = traced_once(block, block.tokens(80))
        assert launched[-1] == "sum_slots"
        x = block.tokens(1)
        assert_close(compiled(x), block.expected(x))
    assert (launched[-1], counter.frame_count) == ("vector_down", 1)


def test_a_range_left_to_upstream_stays_there_in_a_traced_graph(config, launched, monkeypatch):
    slower = by_phase("triton", "slower", prefill=False)
    monkeypatch.setattr(guard.Guard, "judge", lambda _, record, subjects, plan: strictest([plan, slower]))
    block = Block(config).adopted()
    with step(config):
        compiled, _ = traced_once(block, block.tokens(80))
        assert launched == []
        x = block.tokens(3)
        assert_close(compiled(x), block.expected(x))
    assert launched == ["gate_and_route", "grouped_up", "grouped_down", "sum_slots"]


def test_a_swapped_gate_compiles(config, backend):
    block = Block(config).adopted()
    block.experts.gate, x = None, block.tokens(4)
    assert_close(
        torch.compile(call, backend="eager", fullgraph=True)(block.experts, x, None), block.expected(x)
    )
