"""The tokenizer that a file's vocabulary stands for, as the files that transformers loads."""

import json
import re
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ..file import GgufFile
from ..file.header import Strings
from .splitting import Splitting, splitting_of

Merge = tuple[str, str]
PREFIX = "tokenizer.ggml."
WAY_OUT = "pass the original model's name or folder as --tokenizer"
SPACE = "\u2581"  # as SentencePiece writes it
ADDED_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
# The converter types as a control token whatever looks like one. These mark tool calls and reasoning,
# and must stay text: vLLM drops special tokens from a reply before some of its parsers see it.
MARKER = re.compile("<\uff5ctool\u2581.*\uff5c>|\uff5cDSML\uff5c|<\\|tool_call.*\\|>|</?think>")

# The keys under PREFIX. Those that end in `_token_id` only name a token, and always pass.
READ_KEYS = (
    *("model", "pre", "tokens", "token_type", "scores", "merges"),
    *("add_bos_token", "add_eos_token", "add_space_prefix", "normalizer.nfc", "metaspace.prepend_scheme"),
)
HARMLESS_KEYS = (
    "add_sep_token",  # between a pair of texts
    "token_type_count",  # the same
    "clean_spaces",  # it would alter the model's reply, as in "do n't"
)
# Each would change the text before it is split, so it passes only if it is false or empty.
UNSUPPORTED_KEYS = (
    *("normalizer.lowercase", "normalizer.strip_accents"),
    *("remove_extra_whitespaces", "precompiled_charsmap"),
)


class Token(NamedTuple):
    text: str
    kind: int  # a TokenType


def _option(file: GgufFile, name: str, default: Any = None) -> Any:
    return file.values.get(PREFIX + name, default)


def _strings(file: GgufFile, name: str) -> list[str]:
    stored = _option(file, name)
    return stored.decoded() if isinstance(stored, Strings) else []


def tokens_of(file: GgufFile) -> list[Token]:
    """Return the vocabulary in the order of its ids. It is empty if the file has none."""
    texts = _strings(file, "tokens")
    kinds = _option(file, "token_type", [TokenType.NORMAL] * len(texts))
    if not isinstance(kinds, list) or len(kinds) != len(texts):
        raise file.fault(f"has no type for each of its {len(texts):,} tokens; {WAY_OUT}")
    return list(map(Token, texts, kinds))


def tokenizer_files(file: GgufFile, tokens: list[Token]) -> dict[str, str]:
    """Return the names and the texts of the tokenizer's two files."""
    _check_keys(file)
    vocabulary = {token.text: index for index, token in enumerate(tokens)}
    tokenizer, adds_bos = _tokenizer(file, vocabulary, len(tokens))
    tokenizer.add_tokens([_added(token) for token in tokens if token.kind in ADDED_TYPES])
    named = _named_tokens(file, tokens)
    first = [named["bos_token"]] if adds_bos and "bos_token" in named else []
    last = [named["eos_token"]] if _option(file, "add_eos_token") and "eos_token" in named else []
    # By aliases, because a template cannot name a token that holds a colon or a space.
    tokenizer.post_processor = processors.TemplateProcessing(
        single=["first", "$A", "last"],
        special_tokens=[
            dict(id=alias, ids=[vocabulary[text] for text in texts], tokens=texts)
            for alias, texts in (("first", first), ("last", last))
        ],
    )
    options = dict(named, tokenizer_class="PreTrainedTokenizerFast", clean_up_tokenization_spaces=False)
    return {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps(options | _chat_templates(file)),
    }


def _check_keys(file: GgufFile) -> None:
    for key, value in file.values.items():
        name = key.removeprefix(PREFIX)
        if name == key or name.endswith("_token_id") or name in READ_KEYS + HARMLESS_KEYS:
            continue
        if value or name not in UNSUPPORTED_KEYS:
            raise file.fault(f"has {key} = {value!r:.60}, which the plugin cannot honour; {WAY_OUT}")


def _tokenizer(file: GgufFile, vocabulary: dict[str, int], size: int) -> tuple[Tokenizer, bool]:
    """Return the tokenizer without its added tokens, and whether a text starts with the BOS token."""
    kind = _option(file, "model")
    splitting = splitting_of(str(_option(file, "pre")), file.architecture)
    if kind == "gpt2" and splitting:
        return _byte_level(file, vocabulary, splitting), _option(file, "add_bos_token", splitting.adds_bos)
    if kind == "llama" and len(_option(file, "scores", ())) == size > 0:
        merges = _merges_by_score(vocabulary, _option(file, "scores"))
        tokenizer = _sentencepiece(file, vocabulary, merges, _option(file, "add_space_prefix", True))
        return tokenizer, _option(file, "add_bos_token", True)
    if kind == "gemma4":
        tokenizer = _sentencepiece(file, vocabulary, _stored_merges(file, vocabulary), adds_space=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
        return tokenizer, True
    raise file.fault(
        f"has the unknown tokenizer {kind!r}, splitting text as {_option(file, 'pre')!r}; {WAY_OUT}"
    )


def _added(token: Token) -> AddedToken:
    is_text = token.kind == TokenType.USER_DEFINED or MARKER.fullmatch(token.text)
    return AddedToken(token.text, special=not is_text, normalized=False)


def _named_tokens(file: GgufFile, tokens: list[Token]) -> dict[str, str]:
    keys = dict(bos_token="bos", eos_token="eos", unk_token="unknown", pad_token="padding")
    ids = {name: _option(file, f"{key}_token_id") for name, key in keys.items()}
    return {name: tokens[index].text for name, index in ids.items() if index in range(len(tokens))}


def _chat_templates(file: GgufFile) -> dict[str, Any]:
    stem = "tokenizer.chat_template"
    templates = [
        dict(name=key.removeprefix(stem)[1:] or "default", template=text)
        for key, text in file.values.items()
        # Without braces it is no Jinja, but the name of a template that is built into llama.cpp.
        if key.startswith(stem) and isinstance(text, str) and "{" in text
    ]
    if not templates:
        return {}
    return {"chat_template": templates[0]["template"] if len(templates) == 1 else templates}


def _stored_merges(file: GgufFile, vocabulary: dict[str, int]) -> list[Merge]:
    merges = []
    for text in _strings(file, "merges"):
        space = text.find(" ", 1)
        left = text[:space]
        right = text[space + 1 :]
        # llama.cpp passes over a merge that makes no token.
        if left in vocabulary and right in vocabulary and left + right in vocabulary:
            merges.append((left, right))
    return merges


def _merges_by_score(vocabulary: dict[str, int], scores: list[float]) -> list[Merge]:
    """Derive the merges of a SentencePiece vocabulary.

    SentencePiece joins any two neighbours that make a token, best score first, and then leftmost.
    """
    pairs = [
        (text[:cut], text[cut:])
        for text in vocabulary
        for cut in range(1, len(text))
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    ]
    return sorted(pairs, key=lambda pair: (-scores[vocabulary["".join(pair)]], -len(pair[0])))


def _byte_level(file: GgufFile, vocabulary: dict[str, int], splitting: Splitting) -> Tokenizer:
    merges = _stored_merges(file, vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    if _option(file, "normalizer.nfc", splitting.composes):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(
    file: GgufFile, vocabulary: dict[str, int], merges: list[Merge], adds_space: bool
) -> Tokenizer:
    """Build a SentencePiece tokenizer.

    With `adds_space`, each stretch between added tokens gains a space, unless the file says where.
    """
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    steps: list[normalizers.Normalizer] = [normalizers.NFC()] if _option(file, "normalizer.nfc") else []
    if scheme := _option(file, "metaspace.prepend_scheme"):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
        adds_space = scheme != "never"
    elif adds_space:
        steps.append(normalizers.Prepend(SPACE))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    to_text = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*to_text, decoders.Strip(" ", int(adds_space))])
    return tokenizer
