"""On real vocabularies, a header gives the original tokenizer's ids, and llama.cpp's stop tokens."""

import random
import re
import shutil

import pytest
from gguf import TokenType
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from tests import llama_cpp
from tests.gguf import vocabularies
from tests.gguf.converter import convert
from tests.gguf.originals import save_original
from tests.gguf.test_tokenizer import LINES
from vllm_moe_plugin.integrations.gguf.file import opened
from vllm_moe_plugin.integrations.gguf.model.generation import special_ids
from vllm_moe_plugin.integrations.gguf.model.tokenizer import tokenizer_files, tokens_of

slow = pytest.mark.slow
# llama.cpp ships these vocabularies, with texts and the ids that the original tokenizer gave for them.
SHIPPED = [
    "refact",
    "llama-spm",
    "starcoder",
    "gpt-2",
    "qwen2",
    "qwen35",
    "deepseek-llm",
    "llama-bpe",
    "gemma-4",
]
IN_CI = SHIPPED[:2]
HINDI = "\u0928\u092e\u0938\u094d\u0924\u0947 \u0926\u0941\u0928\u093f\u092f\u093e"
THAI = "\u0e2a\u0e27\u0e31\u0e2a\u0e14\u0e35\u0e04\u0e23\u0e31\u0e1a"
CAPITALS = "\u043f\u0440\u0438\u0432\u0435\u0442\u041c\u0438\u0440 caf\u00e9\u00c9t\u00e9 \u00c9COLE"


def texts():
    """Whole lines, and seeded mixes of their pieces, so that unlike scripts meet."""
    lines = [each.replace("<end>", "") for each in (*LINES, HINDI, THAI, CAPITALS)]
    text = " ".join(lines)
    draw = random.Random(0)
    starts = [[draw.randrange(len(text)) for _ in range(6)] for _ in range(300)]
    return lines + ["".join(text[start : start + 5] for start in each) for each in starts]


def shipped(name, ending=""):
    return llama_cpp.source(f"models/ggml-vocab-{name}.gguf{ending}")


def encoder_of(path, more_keys=()):
    file = opened(path)
    file.values.update(more_keys)
    tokenizer = Tokenizer.from_str(tokenizer_files(file, tokens_of(file))["tokenizer.json"])
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[] if each in IN_CI else slow) for each in SHIPPED]
)
def test_the_ids_that_llama_cpp_recorded_from_the_original(name):
    separator = "\n__ggml_vocab_test__\n"
    given = shipped(name, ".inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [list(map(int, line.split())) for line in shipped(name, ".out").read_text().splitlines()]
    # qwen35 is Qwen2's vocabulary under another name, and its last texts were recorded uncomposed.
    # test_qwen_composes_characters_as_transformers_does has what the original does.
    uncomposed = {"tokenizer.ggml.normalizer.nfc": False} if name == "qwen35" else {}
    assert len(given) > 40 and list(map(encoder_of(shipped(name), uncomposed), given)) == expected


@slow
@pytest.mark.parametrize("name", SHIPPED)
def test_the_stop_tokens_are_llama_cpps(name):
    said = llama_cpp.run("llama-tokenize", "-m", shipped(name), "-p", "a", "--verbose")
    theirs = {int(each) for each in re.findall(r" - (\d+) \('", said.partition("all EOG tokens")[2])}
    file = opened(shipped(name))
    tokens = tokens_of(file)
    # The originals' generation configs stop at neither the marks of code completion nor ordinary text.
    departures = {
        each
        for each in theirs
        if re.search("fim_pad|repo_?name|file_sep", tokens[each].text)
        or tokens[each].kind == TokenType.NORMAL
    }
    stated = file.values["tokenizer.ggml.eos_token_id"]
    assert set(special_ids(file, tokens)["eos_token_id"]) == theirs - departures | {stated}


def assert_the_originals_ids(path, encode, scratch, where_llama_cpp_agrees=(*LINES[:2], HINDI, THAI)):
    """llama.cpp departs at capitals outside ASCII, which those texts lack."""
    ours = encoder_of(path)
    for text in texts():
        assert ours(text) == encode(text), ascii(text)
    for text in where_llama_cpp_agrees:
        assert llama_cpp.token_ids(path, text, scratch)[-len(ours(text)) :] == ours(text)


@slow
def test_gpt_oss(tmp_path, path):
    saved = save_original("gpt-oss", tmp_path / "original", save_tokenizer=vocabularies.save_harmony)
    harmony = vocabularies.harmony()
    assert_the_originals_ids(saved.converted(path), harmony.encode, tmp_path)
    file = opened(path)
    stops = {harmony.decode([each]) for each in special_ids(file, tokens_of(file))["eos_token_id"]}
    assert stops == {"<|return|>", "<|call|>", "<|endoftext|>"}


@slow
def test_tekken(tmp_path, path):
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    saved = save_original("mistral-large-3", tmp_path / "original")
    shutil.copy(vocabularies.REAL_TEKKEN, saved.folder / "tekken.json")
    tekken = Tekkenizer.from_file(saved.folder / "tekken.json")
    saved.converted(path, "--vocab-only")
    assert_the_originals_ids(path, lambda text: tekken.encode(text, bos=False, eos=False), tmp_path)
    # The converter gave it the name of a template, and no template.
    file = opened(path)
    assert file.chat_template == "mistral-v3-tekken"
    assert "chat_template" not in tokenizer_files(file, tokens_of(file))["tokenizer_config.json"]


@slow
def test_mixtral(tmp_path, path):
    from sentencepiece import SentencePieceProcessor

    folder = tmp_path / "original"
    saved = save_original("mixtral", folder, save_tokenizer=vocabularies.save_sentencepiece)
    original = SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    assert_the_originals_ids(saved.converted(path), original.encode, tmp_path)


@slow
def test_granite(tmp_path, path):
    """The converter knows this tokenizer, so nothing stands in for any part of it."""
    from tests.engines.test_granite import GRANITE

    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    saved = save_original("granite", tmp_path / "original", save_tokenizer=lambda *_: len(tokenizer))
    tokenizer.save_pretrained(saved.folder)
    original = Tokenizer.from_file(hf_hub_download(GRANITE, "tokenizer.json"))
    convert(saved.folder, path)
    assert_the_originals_ids(path, lambda text: original.encode(text).ids, tmp_path, (LINES[0], HINDI, THAI))
    indented = "    1"  # llama.cpp cuts before a digit, and the original before the space in front of it
    assert (
        encoder_of(path)(indented)
        == tokenizer.encode(indented)
        != llama_cpp.token_ids(path, indented, tmp_path)
    )


@slow
@pytest.mark.parametrize(("name", "kind"), [("qwen2", "Qwen2Tokenizer"), ("qwen35", "Qwen3_5Tokenizer")])
def test_qwen_composes_characters_as_transformers_does(name, kind):
    """llama.cpp does not. These two files are older than the key that asks for it."""
    import transformers

    file = opened(shipped(name))
    vocabulary = {token.text: index for index, token in enumerate(tokens_of(file))}
    merges = [tuple(each.split(" ")) for each in file.values["tokenizer.ggml.merges"].decoded()]
    original = getattr(transformers, kind)(vocab=vocabulary, merges=merges)
    assert list(map(encoder_of(file.path), texts())) == original(texts(), add_special_tokens=False).input_ids
