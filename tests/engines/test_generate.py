"""`LLM(...).generate` on the Triton kernels gives transformers' greedy tokens."""

import pytest
import torch

from tests.engines.engine import COMPILED, assert_kernels_ran, generate
from tests.families import FAMILIES, NEW_TOKENS, PROMPTS, build, greedy_tokens
from tests.producers import PRODUCERS, save_gpt_oss, save_packed
from tests.quantised import save_fp8
from vllm_moe_plugin.ops.measure.compare import TOLERANCES, row_error

ACTIVE = "moe plugin: 2/2 layers on triton"
IN_CI = ("olmoe", "qwen2_moe", "deepseek_v3")
LOGIT_TOLERANCE = 0.01


@pytest.mark.parametrize(
    "family",
    [pytest.param(family, marks=() if family in IN_CI else pytest.mark.slow) for family in FAMILIES],
)
def test_family(family, tmp_path):
    model = build(family)
    model.save_pretrained(tmp_path)
    answer, log = generate(tmp_path, dict(model=tmp_path, swap=family == "deepseek_v3"))
    expected = greedy_tokens(model)
    assert_kernels_ran(log)
    assert ACTIVE in log and answer["tokens"] == expected
    assert family != "deepseek_v3" or answer["after the swap"] == expected
    for name, tensor in model.state_dict().items():
        if ".experts." in name:
            tensor.copy_(tensor.roll(1, 0))
    assert greedy_tokens(model) != expected, "the experts do not decide these tokens"


@pytest.mark.parametrize("family", ["qwen2_moe", pytest.param("deepseek_v3", marks=pytest.mark.slow)])
def test_with_vllms_compiler(family, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "vllm"))
    monkeypatch.setenv("TORCH_LOGS", "graph_code")
    model = build(family)
    model.save_pretrained(tmp_path)
    answer, log = generate(tmp_path, dict(model=tmp_path, **COMPILED))
    assert_kernels_ran(log)
    assert ACTIVE in log and answer["tokens"] == greedy_tokens(model)
    assert "torch.ops.vllm_moe.block" in log and "torch.ops.vllm.moe_forward" not in log


def test_a_silent_bypass_fails_on_the_count(tmp_path):
    model = build("olmoe")
    model.save_pretrained(tmp_path)
    answer, log = generate(tmp_path, dict(model=tmp_path, worker_cls="tests.engines.watched.BypassedWorker"))
    assert ACTIVE in log and answer["tokens"] == greedy_tokens(model)
    with pytest.raises(AssertionError, match=r"^0 calls reached our kernels"):
        assert_kernels_ran(log)


def test_block_fp8_deepseek_is_close_to_its_twin(tmp_path):
    model = build("deepseek_v3", hidden_size=256, moe_intermediate_size=128)
    for name, tensor in model.state_dict().items():
        tensor.mul_(1 if "norm" in name else 0.25)
    twin = save_fp8(model.half(), tmp_path / "right").float()
    save_fp8(model, tmp_path / "doubled", scale_by=2)
    jobs = (dict(model=tmp_path / name, dtype="float16", all_logprobs=True) for name in ("right", "doubled"))
    right, doubled, log = generate(tmp_path, *jobs)

    def error(answer):
        expected = torch.stack([twin(torch.tensor([prompt])).logits[0, -1] for prompt in PROMPTS])
        actual = torch.tensor(answer["logprobs"])
        return row_error(actual - actual.mean(1, True), expected - expected.mean(1, True))

    print(f"logit error {error(right):.4f}, and {error(doubled):.4f} with doubled scales")
    assert_kernels_ran(log, steps=2 * NEW_TOKENS)
    assert log.count(ACTIVE) == 2 and error(right) < LOGIT_TOLERANCE < error(doubled)


def test_low_bit_checkpoints_give_their_twins_tokens(tmp_path, monkeypatch):
    """The second layer of Qwen3 stays in bf16."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "vllm"))
    qwen = build("qwen3_moe", moe_intermediate_size=64).bfloat16()
    twins = (
        save_gpt_oss(tmp_path / "gpt-oss"),
        save_packed(qwen, tmp_path / "awq", *PRODUCERS["AWQ"][1:], layers=[0]),
    )
    *answers, log = generate(
        tmp_path,
        dict(model=tmp_path / "gpt-oss", dtype="bfloat16"),
        dict(model=tmp_path / "awq", dtype="float16", **COMPILED),
    )
    assert_kernels_ran(log, steps=2 * NEW_TOKENS)
    assert log.count(ACTIVE) == 2 and [each["tokens"] for each in answers] == [
        greedy_tokens(each.float()) for each in twins
    ]


def take_the_runner_up(router, _, routed):
    """Give the last token its best unchosen expert, in place of its worst chosen one."""
    logits, weights, ids = routed
    ranked = logits[-1].argsort(descending=True)
    ids[-1, -1] = ranked[router.top_k]
    weights[-1] = logits[-1, ids[-1]].softmax(0)


def last_logits_by_routing(twin, prompt):
    """List the twin's last logits: as it routes, and then with the runner-up in each layer in turn."""
    tokens = torch.tensor([prompt])
    found = [twin(tokens).logits[0, -1]]
    for layer in twin.model.layers:
        with layer.mlp.router.register_forward_hook(take_the_runner_up):
            found.append(twin(tokens).logits[0, -1])
    return torch.stack(found)


def centred(logits):
    return logits - logits.mean(-1, keepdim=True)


@pytest.mark.slow
def test_compiled_gpt_oss_is_as_near_its_twin_as_without_the_plugin(tmp_path, monkeypatch):
    """Compiled, vLLM's other layers round differently in bf16, which is enough to change a router's choice.

    So the twin routes as vLLM does without the plugin, and both engines are held to that one result.
    """
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "vllm"))
    twin = save_gpt_oss(tmp_path).float()
    job = dict(model=tmp_path, dtype="bfloat16", all_logprobs=True, **COMPILED)
    logits = {}
    for backend in ("off", "triton"):
        answer, log = generate(tmp_path, job, backend=backend)
        logits[backend] = centred(torch.tensor(answer["logprobs"]))

    expected = []
    for prompt, vllms_own in zip(PROMPTS, logits["off"], strict=True):
        candidates = centred(last_logits_by_routing(twin, prompt))
        expected.append(candidates[(candidates - vllms_own).norm(dim=1).argmin()])
    errors = {backend: row_error(actual, torch.stack(expected)) for backend, actual in logits.items()}
    print(errors)
    assert_kernels_ran(log)
    assert errors["triton"] < min(1.5 * errors["off"], TOLERANCES[torch.bfloat16] * 2)
