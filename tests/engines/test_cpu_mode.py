"""CPU mode's faster parts give the tokens of vLLM's interpreted kernels, and those of transformers."""

import json
import sys

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from tests.engines.engine import SMALL, TIME_LIMIT, child
from tests.engines.sampled import NEW_TOKENS, PROMPTS
from tests.families import build
from vllm_moe_plugin.patches.host import NUMPY_KERNELS

pytestmark = pytest.mark.seam
VOCABULARY = 1100  # more than one block of the kernels, and not a whole number of them
KERNELS = {kernel for kernels in NUMPY_KERNELS.values() for kernel in kernels}
FOR_DRAFTS = {"_expand_idx_mapping_kernel"}


def save_with_a_tokenizer(model, folder):
    """Each token is the character of its number."""
    tokenizer = Tokenizer(models.BPE({chr(token): token for token in range(VOCABULARY)}, []))
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="\0").save_pretrained(folder)
    model.save_pretrained(folder)


def sampled(folder, **options):
    """Give the replies with the faster parts, which must equal those without, and the kernels launched."""
    arguments = dict(SMALL, model=str(folder), skip_tokenizer_init=False, block_size=32)
    arguments.update(max_num_seqs=3, max_num_batched_tokens=48, **options)
    log = folder / "engine.log"
    command = [sys.executable, "-m", "tests.engines.sampled", json.dumps(arguments), folder / "answer.json"]
    with child(command, log, "auto") as process:
        assert process.wait(TIME_LIMIT) == 0, log.read_text()[-6000:]
    assert "going on without CPU mode" not in log.read_text()
    answer = json.loads((folder / "answer.json").read_text())
    for name, fast in answer["fast"].items():
        plain = answer["plain"][name]
        assert fast == dict(plain, logprobs=pytest.approx(plain["logprobs"], abs=1e-4)), name
    return answer["fast"], set(answer["launched"])


def assert_as_in_transformers(model, replies):
    for name, options in (("greedy", {}), ("repetition", dict(repetition_penalty=30.0))):
        prompt = torch.tensor([PROMPTS[name]])
        expected = model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False, **options)
        assert replies[name]["tokens"] == expected[0, -NEW_TOKENS:].tolist(), name
    assert bytes(replies["grammar"]["tokens"]).isdigit()
    letters = bytes(replies["allowed"]["tokens"])
    assert set(letters) <= set(b"ABC") and not any(pair in letters for pair in (b"AA", b"BB", b"CC"))


def test_every_way_of_sampling(tmp_path):
    model = build("qwen3_moe", vocab_size=VOCABULARY, num_attention_heads=4)
    save_with_a_tokenizer(model, tmp_path)
    replies, launched = sampled(tmp_path)
    assert launched >= KERNELS - FOR_DRAFTS
    assert_as_in_transformers(model, replies)
    assert replies["grammar"]["cached"] == 32
    assert replies["biased"]["tokens"] == [8, 8, 8, 7]

    tokens = PROMPTS["seeded"] + replies["seeded"]["tokens"]
    last = model(torch.tensor([tokens[:-1]])).logits[0, -1].log_softmax(0)
    assert replies["seeded"]["logprobs"][-1] == pytest.approx(float(last.max()), abs=1e-4)


@pytest.mark.slow
def test_with_a_sliding_window_and_sinks(tmp_path):
    model = build("gpt_oss", vocab_size=VOCABULARY, sliding_window=9)
    save_with_a_tokenizer(model, tmp_path)
    replies, _ = sampled(tmp_path)
    assert_as_in_transformers(model, replies)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculation_changes_no_token(method, tmp_path):
    model = build("qwen3_moe", vocab_size=VOCABULARY, num_attention_heads=4)
    save_with_a_tokenizer(model, tmp_path)
    drafts = (
        dict(prompt_lookup_min=1, prompt_lookup_max=3) if method == "ngram" else dict(model=str(tmp_path))
    )
    replies, launched = sampled(
        tmp_path, speculative_config=dict(drafts, method=method, num_speculative_tokens=3)
    )
    assert launched >= FOR_DRAFTS
    assert_as_in_transformers(model, replies)
