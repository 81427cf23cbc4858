"""A file's vocabulary gives llama.cpp's ids, and decodes to the text."""

import functools
import json
import re
import unicodedata

import gguf
import pytest
import regex
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

from tests import llama_cpp
from tests.gguf.originals import save_original
from tests.gguf.vocabularies import in_bytes
from vllm_moe_plugin.integrations.gguf.file import opened
from vllm_moe_plugin.integrations.gguf.model.splitting import SPLITTINGS
from vllm_moe_plugin.integrations.gguf.model.tokenizer import SPACE, tokenizer_files, tokens_of

LINES = [
    " Hello,  world!   It's  I'LL we'Re don't 'quoted'  \t tabs\t\tand trailing   ",
    "1 12 123 1234 1234567 3.14159 -42 1,000,000 x86_64 2nd \u0663\u0664\u0665\u0666 \u00bd \u2167",
    "def f(x):\n    return {'a': x[0]->b}  # camelCaseName HTTPServer\r\n\r\n\n  </div>/\n/ a+=b;$var @me",
    "\U0001f680\U0001f680 (ok) \U0001f636\u200d\U0001f32b\ufe0f \u2705 \u2014 \u201cquotes\u201d \u20ac5",
    "\u6211\u60f3\u5728apple\u5de5\u4f5c1314\u5929\uff0c"
    "\u3053\u3093\u306b\u3061\u306f\u30ab\u30ca\u3002 \ud55c\uad6d\uc5b4",
    "\u041d\u0435\u0449\u043e \u043d\u0430 \u0411\u044a\u043b \u0645\u0631\u062d\u0628\u0627 "
    "\u0928\u092e\u0938\u094d\u0924\u0947",
    "Stra\u00dfe caf\u00e9 cafe\u0301 \u0e2a\u0e27\u0e31\u0e2a\u0e14\u0e35 no\u00a0break "
    "<end> after<end>\n\n\n ",
]
TEXT = "\n".join(LINES)
KINDS = [*SPLITTINGS, "gemma4", "llama"]


@functools.cache
def vocabulary(byte_level):
    """Trained on unsplit stretches of the text, so that a boundary in the wrong place changes the ids."""
    tokenizer, letters = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet() if byte_level else []
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    seen = TEXT if byte_level else TEXT.replace("\u2705", "")  # which must then fall back to bytes
    seen = seen.replace("<end>", "")
    stretches = [seen[start : start + size] for start in range(len(seen)) for size in (2, 3, 5)]
    tokenizer.train_from_iterator(
        stretches, trainers.BpeTrainer(initial_alphabet=letters, show_progress=False)
    )
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), list(map(" ".join, model["merges"]))


def saved(kind, folder):
    (tokens, merges), writer = vocabulary(kind in SPLITTINGS), gguf.GGUFWriter(folder / "it.gguf", "llama")
    fallback = [] if kind in SPLITTINGS else [f"<0x{code:02X}>" for code in range(256)]
    writer.add_tokenizer_model("gpt2" if kind in SPLITTINGS else kind)
    writer.add_tokenizer_pre(kind if kind in SPLITTINGS else "default")
    writer.add_token_list(["<start>", "<end>", *fallback, *tokens])
    types = [gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.BYTE] * len(fallback)
    writer.add_token_types(types + [gguf.TokenType.NORMAL] * len(tokens))
    writer.add_token_scores([-float(place) for place in range(len(types) + len(tokens))])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_bool("tokenizer.ggml.normalizer.nfc", kind.startswith("qwen"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    file = opened(folder / "it.gguf")
    for name, text in tokenizer_files(file, tokens_of(file)).items():
        (folder / name).write_text(text)
    return file.path, AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("kind", ["deepseek-v3", "deepseek-llm", "qwen35", "kimi-k2", "gemma4", "llama"])
def test_it_decodes_to_the_same_text(kind, tmp_path):
    tokenizer, text = saved(kind, tmp_path)[1], TEXT.replace("<end>", "")
    expected = unicodedata.normalize("NFC", text) if kind == "qwen35" else text
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_ids_are_llama_cpps(kind, tmp_path):
    path, tokenizer = saved(kind, tmp_path)
    # llama.cpp takes Kimi's words for runs of letters, whatever their marks and capitals.
    text = "\n".join(LINES[:2] + LINES[3:5]).lower() if kind == "kimi-k2" else TEXT
    # Nor does it compose characters for a byte-level vocabulary that asks for it.
    composed = unicodedata.normalize("NFC", text) if kind.startswith("qwen") else text
    theirs = llama_cpp.token_ids(path, composed, tmp_path)
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode(text)) == tokenizer.convert_ids_to_tokens(theirs)


def test_kimi_splits_as_its_own_tokenizer_does(tmp_path):
    """That is tiktoken, with the pattern that llama.cpp's source quotes."""
    (pattern,) = re.findall(
        r"^// (\[\\p\{Han\}\]\+\|.*)$", llama_cpp.source("src/unicode.cpp").read_text(), re.M
    )
    ours = saved("kimi-k2", tmp_path)[1].backend_tokenizer.pre_tokenizer
    words = [word for word, _ in ours.pre_tokenize_str(TEXT)]
    assert words == list(map(in_bytes, regex.findall(pattern, TEXT, regex.VERSION1)))
    assert in_bytes("\u0928\u092e\u0938\u094d\u0924\u0947") in "|".join(words) and "Case" in words


@pytest.mark.parametrize("scheme", ["first", "always", "never"])
def test_a_space_goes_where_the_original_puts_one(scheme, tmp_path, path):
    """llama.cpp puts one after every added token, whatever the file says."""
    saved = save_original("mixtral", tmp_path / "original")
    original = Tokenizer.from_file(str(saved.folder / "tokenizer.json"))
    original.normalizer = None
    original.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    original.save(str(saved.folder / "tokenizer.json"))
    file = opened(saved.converted(path))
    ours = Tokenizer.from_str(tokenizer_files(file, tokens_of(file))["tokenizer.json"])
    for text in ("a b<end>c<end> d", " e"):
        assert ours.encode(text, add_special_tokens=False).ids == original.encode(text).ids
