"""The stop tokens and the sampling defaults that a header gives."""

from gguf import TokenType

from ....settings import logger, printable
from ..file import GgufFile
from .keys import Config
from .tokenizer import Token

SAMPLING_PREFIX = "general.sampling."
SAMPLING = dict(
    temp="temperature", top_k="top_k", top_p="top_p", min_p="min_p", penalty_repeat="repetition_penalty"
)
# A header names at most three stop tokens. The others are known by their text, as in llama.cpp.
STOPS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "</s>"),
    *("<|return|>", "<|call|>"),  # gpt-oss
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
    *("[EOS]", "[EOT]"),  # Kimi
    "[e~[",  # MiniMax
    "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek
)


def special_ids(file: GgufFile, tokens: list[Token]) -> Config:
    stated = [file.values.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    by_text = [
        index for index, token in enumerate(tokens) if token.kind != TokenType.NORMAL and token.text in STOPS
    ]
    stops = list(dict.fromkeys(each for each in stated + by_text if type(each) is int))
    return dict(bos_token_id=file.values.get("tokenizer.ggml.bos_token_id"), eos_token_id=stops or None)


def sampling_defaults(file: GgufFile) -> Config:
    """Return the file's sampling settings, under transformers' names."""
    defaults = {}
    unknown = []
    for key, value in file.values.items():
        if key.startswith(SAMPLING_PREFIX):
            if name := SAMPLING.get(key.removeprefix(SAMPLING_PREFIX)):
                defaults[name] = value
            else:
                unknown.append(key)
    if unknown:
        logger.warning("moe plugin: vLLM has no default for %s", printable(", ".join(sorted(unknown))))
    return defaults | {"do_sample": True} if defaults else {}
