"""Today's checkpoints get an answer on today's AMD cards, with AITER and without."""

import pytest
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from tests.tools.explain.asking import served_with
from tests.tools.explain.checkpoints_of_2026 import CHECKPOINTS

pytestmark = pytest.mark.xdist_group("explain")
CARDS = ("MI355X", "Strix Halo", "MI300X", "RX 7900 XTX")
QUICK = {
    ("MI300X", "AITER", "GLM-5-FP8"),
    ("MI300X", "AITER", "Nemotron-3-Super-120B-A12B-BF16"),
    ("RX 7900 XTX", "plain", "Qwen3.5-122B-A10B-GPTQ-Int4"),
    ("RX 7900 XTX", "AITER", "GLM-4.7-Flash"),
}
CASES = [
    pytest.param(card, library, name, marks=[] if (card, library, name) in QUICK else [pytest.mark.slow])
    for card in CARDS
    for library in ("plain", "AITER")
    for name in CHECKPOINTS
]


@pytest.mark.parametrize(("card", "library", "name"), CASES)
def test_it_answers(cli, tmp_path, monkeypatch, card, library, name):
    monkeypatch.setenv("VLLM_ROCM_MOE_PADDING", "0")  # a checkpoint has no padding between rows
    checkpoint = CHECKPOINTS[name]
    flags = ["--memory", 128] if card == "Strix Halo" else []
    flags += ["--aiter"] if library == "AITER" else []
    report = cli("explain", checkpoint.saved(tmp_path), "--device", card, *flags, "--json")
    print(name, card, library, report["answer"], {each.get("reason") for each in report["layers"]})

    memory = report["memory"]
    weights = memory["expert_bytes"] + memory["other_weight_bytes"]
    # Its other weights are wider than quantised experts, and it has tables of rotations besides.
    assert 0.98 < weights / (checkpoint.billions * 1e9 * checkpoint.expert_bits / 8) < 1.2
    assert ("does not fit" in report["answer"]) == (report["command"] is None)
    if report["command"]:
        served = served_with(report)
        assert served.max_model_len == memory["context_tokens"]
        assert (served.host == "127.0.0.1") == (not card.startswith("MI"))
        assert served.tool_call_parser in (None, *ToolParserManager.list_registered())
        assert served.reasoning_parser in ("", *ReasoningParserManager.list_registered())
