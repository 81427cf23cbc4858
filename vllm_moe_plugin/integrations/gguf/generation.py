"""The stop tokens and sampling defaults that llama.cpp takes from a header."""

from gguf import TokenType

from ...settings import logger, printable
from .file import GgufFile
from .keys import Config

SAMPLING = dict(
    temp="temperature", top_k="top_k", top_p="top_p", min_p="min_p", penalty_repeat="repetition_penalty"
)
# A header names at most three stop tokens. llama.cpp knows the others by their text.
STOPS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "</s>", "<eos>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "[EOS]", "[EOT]"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)


def special_ids(file: GgufFile, tokens: list[tuple[str, int]]) -> Config:
    stated = [file.values.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    known = [index for index, (text, kind) in enumerate(tokens) if kind != TokenType.NORMAL and text in STOPS]
    stops = list(dict.fromkeys(each for each in stated + known if type(each) is int))
    return dict(bos_token_id=file.values.get("tokenizer.ggml.bos_token_id"), eos_token_id=stops or None)


def sampling_defaults(file: GgufFile) -> Config:
    stem = "general.sampling."
    given = {key.removeprefix(stem): value for key, value in file.values.items() if key.startswith(stem)}
    if lacking := sorted(given.keys() - SAMPLING.keys()):
        logger.warning(
            "moe plugin: vLLM has no default for %s", printable(", ".join(stem + each for each in lacking))
        )
    found = {name: given[key] for key, name in SAMPLING.items() if key in given}
    return found and found | {"do_sample": True}
