"""From the converter's file, a real engine gives llama.cpp's logits and the original's."""

from operator import itemgetter

import pytest
import torch

from tests import llama_cpp
from tests.engines.engine import generate
from tests.families import NEW_TOKENS, PROMPTS, greedy_tokens
from tests.gguf import deepseek_v4
from tests.gguf.originals import GPT_OSS_ROPE, ORIGINALS, save_original
from tests.gguf.test_converted import IN_PARTS, fusing

pytestmark = pytest.mark.slow
# Of the logits' spread. All three compute in float32, but llama.cpp's GELU is a table in float16.
TOLERANCE = 0.002
# Where llama.cpp departs from the original, and the flags that bring it back.
CORRECTIONS = {
    # It does not read the header's betas for YaRN.
    "kimi-k2": ("--yarn-beta-fast", "1"),
    # It gives the scores YaRN's gain, which the original turns off. It takes 0 for no value.
    "mistral-large-3": ("--override-kv", "deepseek2.rope.scaling.yarn_log_multiplier=float:1e-9"),
    # The header has no scoring function, and it knows this model's only by the real one's sizes.
    "glm-4.7-flash": ("--override-kv", "deepseek2.expert_gating_func=int:2"),
}
# It always rounds the ends of YaRN's ramp, and has no flag for that. So it judges a gpt-oss that does too.
ROUNDING_GPT_OSS = "gpt-oss with a rounded ramp"


def distance(found, expected):
    """Return the worst prompt's distance, relative to how far its log-probabilities vary."""
    found = torch.as_tensor(found)
    expected = torch.as_tensor(expected)
    spread = (expected - expected.mean(1, keepdim=True)).norm(dim=1)
    return float(((found - expected).norm(dim=1) / spread).max())


def in_transformers(twin, prompts=PROMPTS):
    logits = [twin(torch.tensor([each]), use_cache=False).logits[0, -1] for each in prompts]
    return dict(tokens=greedy_tokens(twin, prompts), logprobs=torch.stack(logits).log_softmax(1))


def in_llama_cpp(path, vocabulary_size, scratch, *flags, prompts=PROMPTS):
    """Return the greedy tokens, and each prompt's log-probabilities for the first of them."""
    tokens = []
    logprobs = []
    with llama_cpp.completing(path, scratch, *flags) as complete:
        for prompt in prompts:
            tokens.append(complete(prompt, n_predict=NEW_TOKENS)["tokens"])
            # It reports only on a token that is a whole character, and from before any bias.
            reply = complete(prompt, n_predict=1, n_probs=vocabulary_size, logit_bias=[["a", 1000]])
            (first,) = reply["completion_probabilities"]
            logprobs.append([each["logprob"] for each in sorted(first["top_logprobs"], key=itemgetter("id"))])
    return dict(tokens=tokens, logprobs=logprobs)


def assert_agree(found, expected):
    """Only llama.cpp stops at the EOS token here, which is the last in these vocabularies."""
    eos = len(expected["logprobs"][0]) - 1

    def up_to_eos(answer):
        return [each[: each.index(eos) + 1] if eos in each else each for each in answer["tokens"]]

    assert up_to_eos(found) == up_to_eos(expected)
    assert distance(found["logprobs"], expected["logprobs"]) < TOLERANCE


@pytest.mark.parametrize("name", [*ORIGINALS, ROUNDING_GPT_OSS])
def test_an_engine_beside_llama_cpp_and_the_original(name, original, tmp_path):
    if name == ROUNDING_GPT_OSS:
        saved = save_original(
            "gpt-oss", tmp_path / "original", rope_parameters=GPT_OSS_ROPE | dict(truncate=True)
        )
    else:
        saved = original(name)
    paths = [
        saved.converted(tmp_path / "plain.gguf"),
        saved.converted(tmp_path / "fused.gguf", *fusing(name), *IN_PARTS),
    ]
    # transformers has no Mistral Large 3. Its makers' own code for it is vLLM's.
    is_mistral = name == "mistral-large-3"
    models = [*paths, saved.folder] if is_mistral else paths
    *answers, log = generate(
        tmp_path, *(dict(model=each, all_logprobs=True) for each in models), backend="auto"
    )
    expected = answers.pop() if is_mistral else in_transformers(saved.twin)
    assert log.count("layers on cpu") == len(models)
    size = saved.twin.config.vocab_size
    if name in (*CORRECTIONS, "gpt-oss"):
        uncorrected = in_llama_cpp(paths[0], size, tmp_path)
        assert distance(uncorrected["logprobs"], expected["logprobs"]) > 10 * TOLERANCE
    for path, ours in zip(paths, answers, strict=True):
        theirs = in_llama_cpp(path, size, tmp_path, *CORRECTIONS.get(name, ()))
        distances = [distance(ours["logprobs"], each["logprobs"]) for each in (expected, theirs)]
        print(f"{name}, {path.name}: {distances[0]:.1e} from the original, {distances[1]:.1e} from llama.cpp")
        assert_agree(ours, expected)
        if name != "gpt-oss":
            assert_agree(ours, theirs)


@pytest.mark.parametrize("header", ["the converter's", "antirez's"])
def test_deepseek_v4_gives_transformers_tokens_in_llama_cpp(header, tmp_path):
    """So the files that tests/rocm/test_deepseek_v4.py loads mean what transformers' model means.

    The types are those in which llama.cpp does not round the activations, which would hide small mistakes.
    """
    saved = deepseek_v4.save_original(tmp_path / "original")
    path = saved.converted(tmp_path / "model.gguf")
    path = deepseek_v4.rewritten(
        path, saved.twin, tmp_path / "f32.gguf", {"_exps": "F32"}, header == "antirez's"
    )
    prompts = [*PROMPTS, [(11 * place) % 251 for place in range(300)]]  # past the window and the compressors
    found = in_llama_cpp(path, saved.twin.config.vocab_size, tmp_path, prompts=prompts)
    expected = in_transformers(saved.twin, prompts)
    print(f"{distance(found['logprobs'], expected['logprobs']):.1e} from transformers")
    assert_agree(found, expected)
