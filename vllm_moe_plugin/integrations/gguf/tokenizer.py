"""The tokenizer that a file's vocabulary stands for. It gives llama.cpp's ids."""

import json
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from .file import GgufFile
from .header import Strings

WAY_OUT = "pass the original model's name or folder as --tokenizer"
SPACE = "\u2581"  # as SentencePiece writes it

SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _words(digits: int, letters: str = r"\p{L}") -> str:
    return rf"{SUFFIX}|{LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}"


def _ending_in(words: str, digits: int, after_marks: str) -> str:
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[{after_marks}]*|{SPACES}"


def _cased_words(digits: int, suffix: str = "") -> str:
    """A capital starts a new word. llama.cpp knows only ASCII's capitals, and takes no mark for a letter."""
    upper, lower = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"
    return _ending_in(f"{LEAD}{upper}*{lower}+{suffix}|{LEAD}{upper}+{lower}*{suffix}", digits, r"\r\n/")


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    whole_words: bool = False  # a piece that is in the vocabulary is one token, whatever the merges say
    starts: bool = False  # with its first token, unless the file says otherwise


# By llama.cpp's names for them.
SPLITTINGS = {
    **dict.fromkeys(("gpt-2", "olmo"), Splitting((GPT2,))),
    **dict.fromkeys(("refact", "starcoder"), Splitting((r"\p{N}", GPT2))),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "pixtral"), Splitting((_words(3),), True, True)),
    **dict.fromkeys(("glm4", "chatglm-bpe", "dbrx", "smaug-bpe"), Splitting((_words(3),))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "megrez"), Splitting((_words(1),))),
    "qwen35": Splitting((_words(1, r"\p{L}\p{M}"),)),
    **dict.fromkeys(
        ("gpt-4o", "llama4", "minimax-m2", "kanana2"), Splitting((_cased_words(3, f"{SUFFIX}?"),))
    ),
    "tekken": Splitting((_cased_words(1),), True, True),
    "kimi-k2": Splitting((_ending_in(rf"\p{{Han}}+|{LEAD}[\p{{L}}&&[^\p{{Han}}]]+{SUFFIX}?", 3, r"\r\n"),)),
    "deepseek-v3": Splitting(
        (
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
        )
    ),
    "deepseek-llm": Splitting(
        (
            r"[\r\n]",
            r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^" + "\u10c7-\u10ff\u2d00-\u2d2d\ua790-\uab68\U0001d400-\U0001dfff]]+",
            r"\s?[!-/:-~" + "\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+\z",
            "[\u0800-\u9fa5\uac00-\ud7ff]+",
            r"\p{N}+",
        )
    ),
}


def tokens_of(file: GgufFile) -> list[tuple[str, int]]:
    """Each token's text and type. Empty for a file with no vocabulary."""
    texts = _strings(file, "tokens")
    kinds = file.values.get("tokenizer.ggml.token_type", [TokenType.NORMAL] * len(texts))
    if not isinstance(kinds, list) or len(kinds) != len(texts):
        raise file.fault(f"has no type for each of its {len(texts):,} tokens; {WAY_OUT}")
    return list(zip(texts, kinds, strict=True))


def _strings(file: GgufFile, name: str) -> list[str]:
    stored = file.values.get(f"tokenizer.ggml.{name}")
    return stored.decoded() if isinstance(stored, Strings) else []


def tokenizer_files(file: GgufFile, tokens: list[tuple[str, int]]) -> dict[str, str]:
    def option(name: str, default: Any = None) -> Any:
        return file.values.get(f"tokenizer.ggml.{name}", default)

    vocabulary, kind = {text: index for index, (text, _) in enumerate(tokens)}, option("model")
    merges = [(each[: each.find(" ", 1)], each[each.find(" ", 1) + 1 :]) for each in _strings(file, "merges")]
    # llama.cpp passes over a merge that makes no token.
    merges = [pair for pair in merges if all(each in vocabulary for each in (*pair, "".join(pair)))]
    if kind == "gpt2" and option("pre") in SPLITTINGS:
        splitting = SPLITTINGS[option("pre")]
        tokenizer = _byte_level(vocabulary, merges, splitting)
        starts = option("add_bos_token", splitting.starts)
    elif kind == "llama" and len(option("scores", ())) == len(tokens) > 0:
        merges = _merges_by_score(vocabulary, option("scores"))
        tokenizer = _pieces(vocabulary, merges, option("add_space_prefix", True))
        starts = option("add_bos_token", True)
    elif kind == "gemma4":
        tokenizer, starts = _pieces(vocabulary, merges, prefixed=False), True
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    else:
        raise file.fault(
            f"has the unknown tokenizer {kind!r}, splitting text as {option('pre')!r}; {WAY_OUT}"
        )
    added = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    tokenizer.add_tokens(
        [
            AddedToken(text, special=of != TokenType.USER_DEFINED, normalized=False)
            for text, of in tokens
            if of in added
        ]
    )
    ids = dict(bos="bos", eos="eos", unk="unknown", pad="padding")
    named = {
        f"{name}_token": tokens[index][0]
        for name, key in ids.items()
        if (index := option(f"{key}_token_id")) in range(len(tokens))
    }
    first, last = (
        [named[name]] if wanted and name in named else []
        for name, wanted in (("bos_token", starts), ("eos_token", option("add_eos_token")))
    )
    # Placeholders, because a template cannot name a token that holds a colon or a space.
    tokenizer.post_processor = processors.TemplateProcessing(
        single=["first", "$A", "last"],
        special_tokens=[
            dict(id=name, ids=[vocabulary[each] for each in texts], tokens=texts)
            for name, texts in (("first", first), ("last", last))
        ],
    )
    options = dict(named, tokenizer_class="PreTrainedTokenizerFast", clean_up_tokenization_spaces=False)
    return {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps(options | _templates(file)),
    }


def _templates(file: GgufFile) -> dict[str, Any]:
    stem = "tokenizer.chat_template"
    found = [
        dict(name=key.removeprefix(stem)[1:] or "default", template=text)
        for key, text in file.values.items()
        if key.startswith(stem) and isinstance(text, str)
    ]
    return {"chat_template": found[0]["template"] if len(found) == 1 else found} if found else {}


def _byte_level(vocabulary: dict[str, int], merges: list[tuple[str, str]], splitting: Splitting) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _pieces(vocabulary: dict[str, int], merges: list[tuple[str, str]], prefixed: bool) -> Tokenizer:
    """As SentencePiece spells text. With `prefixed`, each stretch between added tokens gains a space."""
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    before, after = ([normalizers.Prepend(SPACE)], [decoders.Strip(" ", 1)]) if prefixed else ([], [])
    tokenizer.normalizer = normalizers.Sequence([*before, normalizers.Replace(" ", SPACE)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *after]
    )
    return tokenizer


def _merges_by_score(vocabulary: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a token, best score first, and then leftmost."""
    pairs = [
        (text[:cut], text[cut:])
        for text in vocabulary
        for cut in range(1, len(text))
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    ]
    return sorted(pairs, key=lambda pair: (-scores[vocabulary["".join(pair)]], -len(pair[0])))
