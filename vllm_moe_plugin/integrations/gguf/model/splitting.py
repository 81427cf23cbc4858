"""How byte-level tokenizers split text into words before any merge. A header only names its way.

These are the trained tokenizers' own rules. llama.cpp's differ in that it knows only ASCII's capitals and
composes no characters, and in Kimi's it takes no mark for a letter and starts no word at a capital.
"""

from typing import NamedTuple

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"  # one space or sign may go with the word after it
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"
UP_TO_THREE_DIGITS = r"\p{N}{1,3}"
THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"  # in threes from the right
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    whole_words: bool = False  # a piece that is in the vocabulary is one token, whatever the merges say
    # For files that do not say:
    adds_bos: bool = False
    composes: bool = False  # the text is first put into Unicode's form C


def _words(digits: str, letters: str = r"\p{L}") -> str:
    """Return the pattern in which a word is a run of letters."""
    return rf"{CONTRACTION}|{LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}"


def _cased_words(digits: str, ending: str = "", after_signs: str = r"\r\n/", but: str = "") -> str:
    """Return the pattern in which a capital starts a new word. Marks and caseless letters go with either."""
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    words = f"{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|{SPACES}"


GPT4 = _words(UP_TO_THREE_DIGITS)
GPT4O = _cased_words(UP_TO_THREE_DIGITS, f"{CONTRACTION}?")
KIMI = r"\p{Han}+|" + _cased_words(UP_TO_THREE_DIGITS, f"{CONTRACTION}?", r"\r\n", but=r"&&[^\p{Han}]")
DEEPSEEK_V3 = (
    UP_TO_THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
)
DEEPSEEK_V2 = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^" + "\u10c7-\u10ff\u2d00-\u2d2d\ua790-\uab68\U0001d400-\U0001dfff]]+",
    r"\s?[!-/:-~" + "\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    r"\p{N}+",
)

_BY_NAMES = {
    ("gpt-2",): Splitting((GPT2,)),
    ("olmo",): Splitting((GPT2,), composes=True),
    ("refact", "starcoder"): Splitting((DIGIT, GPT2)),
    ("llama3", "llama-v3", "llama-bpe"): Splitting((GPT4,), whole_words=True, adds_bos=True),
    ("glm4", "glm5"): Splitting((GPT4,), whole_words=True),
    ("chatglm-bpe", "dbrx", "smaug-bpe"): Splitting((GPT4,)),
    ("qwen2", "deepseek-r1-qwen"): Splitting((_words(DIGIT),), composes=True),
    ("megrez",): Splitting((_words(DIGIT),)),
    ("qwen35",): Splitting((_words(DIGIT, r"\p{L}\p{M}"),), composes=True),
    ("gpt-4o", "llama4", "minimax-m2", "kanana2"): Splitting((GPT4O,)),
    ("tekken", "pixtral"): Splitting((_cased_words(DIGIT),), whole_words=True, adds_bos=True),
    ("tekken-num3",): Splitting((_cased_words(THOUSANDS),), whole_words=True, adds_bos=True),
    ("kimi-k2",): Splitting((KIMI,)),
    ("deepseek-v3", "joyai-llm"): Splitting(DEEPSEEK_V3),
    ("deepseek-llm",): Splitting(DEEPSEEK_V2),
}
# By llama.cpp's names, as `tokenizer.ggml.pre` has them.
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names}


def splitting_of(name: str, architecture: str) -> Splitting | None:
    # The converter takes Granite's tokenizer for Refact's, which also cuts before and after every digit.
    if (name, architecture) == ("refact", "granitemoe"):
        return SPLITTINGS["gpt-2"]
    return SPLITTINGS.get(name)
