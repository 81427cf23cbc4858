"""Layers loaded in vllm-gaudi's order, and converted by the real INC."""

import functools
import math
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.platforms import current_platform

from tests import real_inc
from tests.real_vllm import Block, config_for, on_plugin
from tests.samples import assert_close
from tests.stand_ins import habana, vllm_gaudi
from vllm_moe_plugin import patches
from vllm_moe_plugin.integrations.vllm import startup
from vllm_moe_plugin.integrations.vllm.upstream.rival import Upstream
from vllm_moe_plugin.ops import Experts, Routing, route, run_experts
from vllm_moe_plugin.ops.backends import hpu
from vllm_moe_plugin.ops.measure import rounding
from vllm_moe_plugin.ops.measure.compare import row_error
from vllm_moe_plugin.plan import trial
from vllm_moe_plugin.runners import platform_on
from vllm_moe_plugin.runners.gaudi.layer import GaudiLayer
from vllm_moe_plugin.settings import PluginError

pytestmark = pytest.mark.seam
DEEPSEEK = dict(scoring_func="sigmoid", use_grouped_topk=True, num_expert_group=2, topk_group=1)
GROUPED = Routing(2, "sigmoid", True, 2, 1)
LLAMA_4 = dict(top_k=1, apply_router_weight_on_input=True, renormalize=False, owns_gate=False)


class Loader(BaseModelLoader):
    download_model = load_weights = None

    def load_model(self, vllm_config, model_config):
        for block in self.blocks:
            block.layer.moe_op = vllm_gaudi.VllmMixtureOfExpertsOp(block.layer)
        return torch.nn.ModuleDict({"layers": torch.nn.ModuleList(self.blocks)})


@pytest.fixture
def serve(gaudi, monkeypatch, tmp_path):
    """Loads blocks as vllm-gaudi would. Each keeps `before`, its experts as they were."""
    if gaudi.device == "hpu":
        pytest.skip("these layers are built on the CPU")
    config = config_for(dtype="bfloat16")
    config.model_config.enforce_eager = False
    vllm_gaudi.install(monkeypatch)
    monkeypatch.setenv("VLLM_MOE_PLUGIN_BACKEND", "hpu")
    monkeypatch.setattr(type(current_platform), "device_name", "hpu")

    def load(*options, blocked=None, measuring=False, adopted=True):
        loader = Loader(config.load_config)
        loader.blocks = [Block(config, **each) for each in options]
        for block in loader.blocks:
            for table in (block.layer.w13_weight, block.layer.w2_weight):
                table.copy_(table.to(torch.float8_e4m3fn))  # so that unit scales lose nothing
            block.before = block.layer.w13_weight.clone(), block.layer.w2_weight.clone()
        steps = (
            {}
            if blocked is None
            else dict(convert=functools.partial(real_inc.convert_all, folder=tmp_path, blocked=blocked))
        )
        steps = dict(prepare=functools.partial(real_inc.prepare_all, folder=tmp_path)) if measuring else steps
        with set_current_vllm_config(config):
            model = vllm_gaudi.HPUModelRunner().load_model(loader, config, **steps)
        assert set(on_plugin(model)) == {adopted}, [
            block.experts._moe_plugin.plan.objection for block in model.layers
        ]
        return model.layers

    yield load
    patches.undo(["gaudi"])


@pytest.fixture
def tried(gaudi, monkeypatch):
    """For each of the guard's trials, the overloads that it reached."""
    found, check = [], trial.Trial.check

    def watched(self, batch):
        gaudi.calls.clear()
        gaudi.in_graph.clear()
        outcome = check(self, batch)
        found.append(
            [(name, compiled) for (name, _), compiled in zip(gaudi.calls, gaudi.in_graph, strict=True)]
        )
        return outcome

    monkeypatch.setattr(trial.Trial, "check", watched)
    return found


def assert_right(gaudi, block, routing, bias=None, fp8=True, **options):
    x = block.tokens(9)
    with torch.no_grad():
        logits = block.gate(x)[0]
        out = gaudi.compile(block.experts)(x, x if block.experts._moe_plugin.gate.owned else logits)
    assert_close(
        out,
        run_experts(x, Experts(*block.before, **options), *route(logits, routing, bias), "reference"),
        fp8,
    )


def assert_right_as_rounded(gaudi, block, limit):
    """Under a tight clamp, FP8 alone moves a row by a tenth. So round by hand, as the op is asked to."""

    def rounded(values, largest):
        scale = largest / habana.chip.fp8_max
        return (values * (1 / scale)).to(torch.float8_e4m3fn).float() * scale  # in the values' own dtype

    run = gaudi.compile(block.experts)
    for _ in range(8):
        x = block.tokens(9).clamp(-3.5, 3.5)
        x[0, 0] = 251 / 64  # over a prime, no value lies midway between two of FP8's
        with torch.no_grad():
            weights, ids = route(block.gate(x)[0], Routing(2))
            out = run(x, x)
        first, second = (table[ids.long()].float() for table in block.before)
        gate, up = torch.einsum("th,tknh->tkn", rounded(x, x.abs().max().float()), first).chunk(2, -1)
        middle = F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        middle = rounded(middle, limit * limit / (1 + math.exp(-limit)))
        assert row_error(out, torch.einsum("tk,tki,tkhi->th", weights, middle, second)) <= rounding.ALIKE


@pytest.mark.parametrize(
    ("blocked", "overload"),
    [([], "fp8_fused_weights"), (["routed_experts"], "fused_weights"), (["gate"], "fp8_fused_weights")],
    ids=["whole", "experts skipped", "gate skipped"],
)
def test_a_deepseek_block_is_tried_as_converted_and_is_right(serve, gaudi, tried, blocked, overload):
    bias = torch.randn(8) / 4
    (block,) = serve(dict(DEEPSEEK, e_score_correction_bias=bias), blocked=blocked)
    assert hasattr(block.gate, "orig_mod") == (blocked != ["gate"])
    assert tried[-1] == [(overload, True)]
    assert_right(gaudi, block, GROUPED, bias, fp8="fp8" in overload)


def test_a_wrong_converted_op_stops_start_up_where_the_plugin_was_asked_for(serve, monkeypatch):
    right = habana._expert
    monkeypatch.setattr(habana, "_expert", lambda *arguments: 2 * right(*arguments))
    with pytest.raises(PluginError, match="experts are wrong"):
        serve(DEEPSEEK, blocked=[])


def test_llama_4_runs_on_the_converted_op_with_its_own_logits(serve, gaudi):
    (block,) = serve(LLAMA_4, blocked=[])
    assert_right(gaudi, block, Routing(1, renormalize=False), weight_on_input=True)
    assert gaudi.calls[-1][0] == "fp8_fused_weights"
    x, logits = block.tokens(9), torch.randn(9, 8)
    choice = route(logits, Routing(1, renormalize=False))
    assert_close(
        block.experts(x, logits), run_experts(x, Experts(*block.before, weight_on_input=True), *choice), True
    )


@pytest.mark.parametrize(
    ("options", "blocked"), [(dict(swiglu_limit=0.5), []), ({}, ["moe_op$"])], ids=["clamp", "op skipped"]
)
def test_what_the_op_cannot_serve_is_read_from_its_lists_and_held_once(serve, gaudi, options, blocked):
    (block,) = serve(options, blocked=blocked)
    if options:
        assert_right_as_rounded(gaudi, block, options["swiglu_limit"])
    else:
        assert_right(gaudi, block, Routing(2))
    assert gaudi.calls[-1][0] == "bias_fp8_fused_weights" or not options
    assert block.layer.moe_op.w2_list[3].weight.numel() == 0
    assert block.to("meta").experts._moe_plugin.kernels.source.experts().down.data.is_meta


@pytest.mark.parametrize("options", [DEEPSEEK, dict(DEEPSEEK, swiglu_limit=0.5)], ids=["plain", "clamped"])
def test_a_converted_model_is_one_graph_with_one_gate_and_survives_sleep(serve, gaudi, options):
    (block,) = serve(dict(options, shared_experts=torch.nn.Linear(64, 64).bfloat16()), blocked=[])
    x, graphs = block.tokens(9), []
    compiled = torch.compile(block, backend=lambda *given: graphs.append(given[0]) or gaudi._backend(*given))
    with torch.no_grad():
        before = compiled(x)
        (graph,) = graphs
        names = [getattr(node.target, "__name__", "") for node in graph.graph.nodes]
        assert names.count("linear") + names.count("matmul") == 2  # the gate, and the shared expert
        held = sum(each.nbytes for each in (*block.parameters(), *block.buffers()))
        block._apply(torch.Tensor.clone)._apply(torch.Tensor.clone)  # as moves to the CPU and back are
        assert torch.equal(compiled(x), before)
    assert (
        held
        == sum(each.nbytes for each in (*block.parameters(), *block.buffers()))
        < 1.5 * 8 * 3 * 64 * 32 + 9000
    )


def breaking_the_graph(right):
    return lambda *given, **named: torch._dynamo.graph_break(msg="a new bug") or right(*given, **named)


def raising(right):
    def broken(*_, **__):
        raise ValueError("a new bug")

    return broken


@pytest.mark.parametrize(
    ("owner", "name", "fault", "options"),
    [
        (hpu, "route_torch", raising, DEEPSEEK),
        (hpu, "run_op", raising, dict(swiglu_limit=0.5)),
        (GaudiLayer, "_result", breaking_the_graph, DEEPSEEK),
    ],
    ids=["router", "form", "compile"],
)
def test_with_no_flag_a_fault_of_ours_leaves_the_layer(serve, owner, name, fault, options, monkeypatch, log):
    monkeypatch.setenv("VLLM_MOE_PLUGIN_BACKEND", "auto")
    monkeypatch.setattr(startup, "platform_on", lambda device, _, eager: platform_on(device, "hpu", eager))
    # test_vllm_gaudi.py hears vllm-gaudi's own code. Here it can run the layer, and is not asked.
    monkeypatch.setattr(Upstream, "can_run", lambda *_: True)
    monkeypatch.setattr(Upstream, "as_it_routes", mock.Mock(side_effect=NotImplementedError))
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    (block,) = serve(options, blocked=[], adopted=False)
    assert "1/1 layers left to vLLM" in log[-1] and "a new bug" in log[-1]
    assert torch.equal(block.layer.moe_op.w13_list[3].weight.T.bfloat16(), block.before[0][3])


@pytest.mark.parametrize(
    ("options", "routing", "keywords"),
    [
        (LLAMA_4, Routing(1, renormalize=False), dict(weight_on_input=True)),
        (dict(swiglu_limit=0.5), Routing(2), dict(limit=0.5)),
    ],
    ids=["llama 4", "clamp"],
)
def test_calibration_sees_the_layer_and_none_of_the_guards_tokens(
    serve, gaudi, tried, options, routing, keywords
):
    (block,) = serve(options, measuring=True)
    assert tried and not any("measurement" in name for each in tried for name, _ in each)
    x = block.tokens(9)
    logits = block.gate(x)[0]
    out = block.experts(x, logits)
    assert "fp8_measurement_fused_weights" in dict(gaudi.calls)
    assert_close(
        out, run_experts(x, Experts(*block.before, **keywords), *route(logits, routing), "reference")
    )


def test_experts_that_inc_cannot_measure_stop_calibration(serve):
    with pytest.raises(PluginError, match=r"cannot measure ungated experts; add .* to the blocklist"):
        serve(dict(activation="relu2_no_mul", ckpt_names=("up_proj", "down_proj", None)), measuring=True)


def test_every_trial_is_compiled_as_serving_compiles(serve, gaudi, tried, monkeypatch):
    asked = []
    settings = types.SimpleNamespace(
        get_compile_args=lambda: asked.append(1) or dict(backend="hpu_backend", dynamic=False)
    )
    utilities = types.SimpleNamespace(HPUCompileConfig=lambda: settings)
    monkeypatch.setitem(sys.modules, "vllm_gaudi.utils", utilities)
    with torch._dynamo.config.patch(recompile_limit=2):
        serve(dict(width=32), dict(width=64))
    assert len(asked) == 2 * len(tried) == 12  # ours, and vLLM's beside it
    assert [in_graph for each in tried for _, in_graph in each] == [True] * 6
