import copy
from unittest import mock

import pytest
import torch

from tests.families import build
from tests.real_inc import convert_gates
from tests.real_vllm import Block, config_for, load, step
from tests.samples import assert_close
from vllm_moe_plugin.integrations.vllm import judging
from vllm_moe_plugin.ops import Experts, Routing, route, run_experts
from vllm_moe_plugin.ops.backends.plan import Plan
from vllm_moe_plugin.ops.measure.compare import row_error

pytestmark = pytest.mark.seam


def counting(gate):
    calls = []
    gate.register_forward_hook(lambda *_: calls.append(1))
    return calls


def replacement(gate):
    new = copy.copy(gate)
    new._parameters = {"weight": torch.nn.Parameter(torch.randn_like(gate.weight), False), "bias": None}
    new._forward_hooks = type(gate._forward_hooks)()
    return new


@pytest.fixture(params=["on the plugin", "left to upstream"])
def make(request, config, monkeypatch):
    """The hidden size equals the expert count, so that no shape error helps."""
    if request.param == "left to upstream":
        monkeypatch.setattr(judging, "plan", lambda *_: Plan.left("declined"))
    with step(config):
        yield lambda **options: Block(config, experts=64, hidden=64, **options).adopted()


@pytest.mark.parametrize(
    ("state", "given", "source"),
    [
        ("live", "placeholder", "gate"),
        ("live", "real", "gate"),
        ("live", "none", "gate"),
        ("absent", "placeholder", "placeholder"),
        ("absent", "real", "real"),
        ("cleared", "placeholder", "gate"),
        ("cleared", "real", "real"),
        ("cleared", "none", "gate"),
        ("stale", "placeholder", "gate"),
        ("stale", "real", "real"),
        ("stale", "none", "gate"),
        ("replaced on the runner", "placeholder", "gate"),
        ("handed over later", "real", "real"),
    ],
)
def test_the_table(make, state, given, source):
    block = make(owns_gate=state not in ("absent", "handed over later"))
    runner, old = block.experts, block.gate
    current = old if state in ("live", "absent") else replacement(old)
    if state in ("cleared", "stale"):
        block.gate, runner.gate = current, None if state == "cleared" else old
    elif current is not old:
        runner.gate = current
    x = block.tokens(5)
    logits = {"placeholder": x, "real": torch.randn(5, 64), "none": None, "gate": current(x)[0]}
    calls, old_calls = counting(current), counting(old) if old is not current else []
    for turn in (1, 2):
        assert_close(runner(x, logits[given]), block.expected(x, logits[source]))
        assert (len(calls), old_calls) == (turn * (source == "gate"), [])


def test_no_gate_and_no_logits(make):
    block = make(owns_gate=False)
    calls = counting(block.gate)
    with pytest.raises(ValueError, match="experts has no gate, and router_logits is None"):
        block.experts(block.tokens(2), None)
    assert not calls


@pytest.mark.parametrize("state", ["cleared", "stale"])
def test_a_gate_that_is_lost_everywhere(make, state):
    block = make()
    block.gate.updated_fp8_weight = True
    block.experts.gate = None if state == "cleared" else block.gate
    x, calls = block.tokens(2), counting(block.gate)
    with pytest.raises(RuntimeError, match="experts has lost its gate"):
        block.experts(x, x)
    assert not calls


def test_the_stash_registers_no_module(config):
    block = Block(config)
    before = [name for name, _ in block.named_modules(remove_duplicate=False)]
    assert [name for name, _ in block.adopted().named_modules(remove_duplicate=False)] == [
        *before,
        "moe_plugin",
    ]


@pytest.mark.parametrize("experts", [8, 64], ids=["narrow logits", "as wide as the hidden size"])
@pytest.mark.parametrize("runner_gate", ["cleared", "stale"])
def test_deepseek_after_real_fp8_conversion(experts, runner_gate, tmp_path):
    build("deepseek_v3", n_routed_experts=experts, num_hidden_layers=1).save_pretrained(tmp_path)
    model, config = load(tmp_path, dtype="bfloat16")
    block = model.model.layers[0].mlp
    runner, layer, old = block.experts, block.experts.routed_experts, block.gate
    runner.gate = None  # as vllm-gaudi does, so that INC finds the gate under the block
    convert_gates(block, tmp_path)
    runner.gate = old if runner_gate == "stale" else None
    assert block.gate.weight.dtype == torch.float8_e4m3fn

    x = torch.randn(9, 64).bfloat16()
    choice = route(block.gate(x)[0], Routing(2, "sigmoid", True, 4, 2, 2.5), old.e_score_correction_bias)
    expected = run_experts(x, Experts(layer.w13_weight, layer.w2_weight), *choice, "reference")
    with step(config):
        expected += block.shared_experts(x)
        with mock.patch.object(runner, "_moe_plugin", None):
            if (experts, runner_gate) == (64, "cleared"):
                assert row_error(block(x), expected) > 0.5
            else:
                with pytest.raises((RuntimeError, AssertionError)):
                    block(x)
        calls = counting(block.gate)
        assert_close(block(x), expected)
    assert calls == [1]


def test_real_conversion_of_a_gate_that_is_still_shared(tmp_path):
    block = Block(config_for(dtype="bfloat16")).adopted()
    convert_gates(block, tmp_path)
    (converted,) = (gate for gate in (block.gate, block.experts.gate) if hasattr(gate, "orig_mod"))
    x = block.tokens(5)
    assert_close(block(x), block.expected(x, converted(x)[0]))
