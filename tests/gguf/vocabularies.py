"""Tokenizers as the originals ship them: tiny ones in each format, and the real ones that packages hold."""

import base64
import json
import re
from importlib import resources
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter, bytes_to_unicode

from tests import llama_cpp

SPACE = "\u2581"
REAL_TEKKEN = resources.files("mistral_common") / "data/tekken_240911.json"
REAL_SENTENCEPIECE = resources.files("mistral_common") / "data/tokenizer.model.v1"  # Mixtral's
TEKKEN_SPECIALS = 32


class Vocabulary(NamedTuple):
    special: tuple[str, ...] = ("<end>",)  # the last is the EOS token, and the first the BOS
    markers: tuple[str, ...] = ()  # added tokens that the original keeps as text
    words: tuple[str, ...] = ()  # ordinary tokens, beside one for each byte
    template: str = ""  # the name of one of llama.cpp's copies of the real ones
    thinks: bool = True  # else the template loses its tags for reasoning

    def chat_template(self):
        text = self.template and llama_cpp.source(f"models/templates/{self.template}.jinja").read_text()
        return text if self.thinks else re.sub("</?think>", "<unused>", text)


def in_bytes(text):
    """Spell a text as a byte-level vocabulary does."""
    return "".join(bytes_to_unicode()[code] for code in text.encode())


def _with_prefixes(words):
    """Return the words and their beginnings, so that each can be merged from a shorter one."""
    return list(dict.fromkeys(word[:end] for word in words for end in range(2, len(word) + 1)))


def _bpe(letters, words, **options):
    words = _with_prefixes(words)
    ids = {token: index for index, token in enumerate(dict.fromkeys([*letters, *words]))}
    return Tokenizer(models.BPE(ids, [(word[:-1], word[-1]) for word in words], **options))


def _save(tokenizer, vocabulary, folder):
    tokenizer.add_tokens([AddedToken(each, special=False, normalized=False) for each in vocabulary.markers])
    tokenizer.add_special_tokens(list(vocabulary.special))
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=vocabulary.special[0],
        eos_token=vocabulary.special[-1],
        chat_template=vocabulary.chat_template() or None,
    ).save_pretrained(folder)
    return tokenizer.get_vocab_size()


def save_byte_level(vocabulary, folder):
    """Like the other `save_` functions, return the number of tokens."""
    letters = [bytes_to_unicode()[code] for code in range(256)]
    tokenizer = _bpe(letters, map(in_bytes, ("ab", *vocabulary.words)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _save(tokenizer, vocabulary, folder)


def save_byte_fallback(vocabulary, folder):
    letters = [*(f"<0x{code:02X}>" for code in range(256)), SPACE, "\n", *map(chr, range(33, 127))]
    words = [word.replace(" ", SPACE) for word in ("ab", *vocabulary.words)]
    tokenizer = _bpe(letters, words, byte_fallback=True)
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback()])
    return _save(tokenizer, vocabulary, folder)


def save_tekken(vocabulary, folder):
    """Mistral's own format, in the version of Mistral Large 3. Its special tokens are fixed."""
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    named = [each["token_str"].value for each in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    specials = [*named, "[ARGS]", "[CALL_ID]"]
    tokens = [bytes([code]) for code in range(256)]
    tokens += _with_prefixes(word.encode() for word in ("ab", *vocabulary.words))
    size = TEKKEN_SPECIALS + len(tokens)
    config = dict(
        pattern=r"\s+|\S+",
        num_vocab_tokens=len(tokens),
        default_vocab_size=size,
        default_num_special_tokens=TEKKEN_SPECIALS,
        version="v13",
    )
    content = dict(
        config=config,
        vocab=[
            dict(rank=rank, token_bytes=base64.b64encode(token).decode(), token_str=None)
            for rank, token in enumerate(tokens)
        ],
        special_tokens=[
            dict(rank=rank, token_str=each, is_control=True) for rank, each in enumerate(specials)
        ],
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tekken.json").write_text(json.dumps(content))
    return size


def harmony():
    """Return gpt-oss's real tokenizer, which vLLM's harmony library has built in."""
    import openai_harmony

    return openai_harmony.load_harmony_encoding(openai_harmony.HarmonyEncodingName.HARMONY_GPT_OSS)


def save_harmony(vocabulary, folder):
    """gpt-oss's real vocabulary, in transformers' format. `vocabulary` gives only the template."""
    encoding = harmony()
    first_special, *_ = encoding.encode("<|startoftext|>", allowed_special="all")
    last_special, *_ = encoding.encode("<|call|>", allowed_special="all")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "ranks").open("w") as ranks:
        for rank in range(first_special):
            print(base64.b64encode(bytes(encoding._inner.decode_bytes([rank]))).decode(), rank, file=ranks)
    tokenizer = TikTokenConverter(str(folder / "ranks")).tokenizer()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    specials = [encoding.decode([each]) for each in range(first_special, last_special + 1)]
    return _save(tokenizer, vocabulary._replace(special=(*specials, "<|return|>"), markers=()), folder)


def save_sentencepiece(vocabulary, folder):
    """Mixtral's real vocabulary."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(REAL_SENTENCEPIECE.read_bytes())
    return 32000


def ids_in(folder):
    """Return the id of each token of a saved tokenizer."""
    if (folder / "tokenizer.json").exists():
        return Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    tekken = json.loads((folder / "tekken.json").read_text())
    ids = {each["token_str"]: each["rank"] for each in tekken["special_tokens"]}
    for each in tekken["vocab"]:
        ids[base64.b64decode(each["token_bytes"]).decode("latin-1")] = TEKKEN_SPECIALS + each["rank"]
    return ids
