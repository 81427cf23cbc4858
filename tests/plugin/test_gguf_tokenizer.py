"""A file's vocabulary gives llama.cpp's ids, and decodes to the text."""

import functools
import json

import gguf
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

from tests import llama_cpp
from vllm_moe_plugin.integrations.gguf.file import opened
from vllm_moe_plugin.integrations.gguf.tokenizer import SPACE, SPLITTINGS, tokenizer_files, tokens_of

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
def vocabulary(in_bytes):
    """Trained on unsplit stretches of the text, so that a boundary in the wrong place changes the ids."""
    tokenizer, letters = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet() if in_bytes else []
    if in_bytes:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    seen = TEXT if in_bytes else TEXT.replace("\u2705", "")  # which must then fall back to bytes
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
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_ids_are_llama_cpps(kind, tmp_path):
    path, tokenizer = saved(kind, tmp_path)
    (tmp_path / "text").write_bytes(TEXT.encode())
    said = llama_cpp.run(
        "llama-tokenize", "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape", "--log-disable"
    )
    ours, theirs = tokenizer.encode(TEXT), json.loads(said)
    assert tokenizer.convert_ids_to_tokens(ours) == tokenizer.convert_ids_to_tokens(theirs)
