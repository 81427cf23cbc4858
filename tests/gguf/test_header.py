"""A GGUF header is the truth about its model, and is checked before anything is built."""

import errno
import json
import struct
from pathlib import Path

import gguf
import pytest
import torch

from tests.gguf_files import save_gguf, tiny
from tests.real_vllm import config_for, load
from vllm_moe_plugin.integrations.gguf.file import opened
from vllm_moe_plugin.integrations.gguf.model.families import config_of


def with_keys(path, family="qwen3_moe", **keys):
    """None drops a key."""

    def edit(tensors, values):
        values.update({key.replace("__", "."): value for key, value in keys.items()})
        for key in [key for key, value in values.items() if value is None]:
            del values[key]

    return save_gguf(tiny(family), path, edit=edit)


def test_it_is_read_as_the_gguf_library_reads_it(path):
    ours, theirs = (
        opened(save_gguf(tiny("gpt_oss"), path, {"_exps": "MXFP4", "attn": "BF16"})),
        gguf.GGUFReader(path),
    )
    for key, value in ours.values.items():
        found = value.decoded() if hasattr(value, "decoded") else value
        assert found == (
            pytest.approx(theirs.fields[key].contents())
            if type(value) is float
            else theirs.fields[key].contents()
        )
    assert len(ours.values) == len(theirs.fields) - 3
    assert [(name, each.kind, each.data.tobytes()) for name, each in ours.tensors.items()] == [
        (each.name, each.tensor_type, each.data.tobytes()) for each in theirs.tensors
    ]


@pytest.mark.parametrize("given", ["beside", "tokenizer", "hf_config_path"])
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_another_config_overrides_nothing(given, family, path):
    changes = dict(
        num_experts_per_tok=4, num_hidden_layers=1, rope_parameters=dict(rope_type="default", rope_theta=1e7)
    )
    tiny(family, **changes).config.save_pretrained(
        other := path.parent / ("" if given == "beside" else "other")
    )
    found = config_for(
        with_keys(path), **{} if given == "beside" else {given: str(other)}
    ).model_config.hf_config
    assert (found.model_type, found.num_experts_per_tok, found.num_hidden_layers) == ("qwen3_moe", 2, 2)
    assert found.rope_parameters["rope_theta"] == 1e4


def test_another_config_adds_what_the_header_lacks(path):
    with_keys(path, "deepseek_v3", expert_group_count=None, expert_group_used_count=None)
    tiny("deepseek_v3", routed_scaling_factor=9.0).config.save_pretrained(path.parent)
    found = config_for(path).model_config.hf_config
    assert (found.n_group, found.topk_group, found.routed_scaling_factor) == (4, 2, 2.5)


def test_a_foreign_familys_config_must_agree(path):
    save_gguf(tiny("olmoe"), path, architecture="novel")
    tiny("olmoe", num_experts_per_tok=4).config.save_pretrained(path.parent)
    with pytest.raises(ValueError, match="expert_used_count = 2, and its config has num_experts_per_tok = 4"):
        config_for(path)


def test_the_attentions_temperature(path):
    with_keys(path, "deepseek_v3", attention__temperature_scale=0.1, attention__temperature_length=16)
    assert config_for(path).model_config.hf_config.llama_4_scaling == dict(
        beta=0.1, original_max_position_embeddings=16
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (dict(attention__novel=1), "qwen3moe.attention.novel = 1, which the plugin cannot honour"),
        (dict(expert_weights_scale=2.5), "expert_weights_scale = 2.5, which"),
        (dict(expert_gating_func=2), "expert_gating_func = 2, which"),
        (dict(rope__dimension_count=16), "rope.dimension_count = 16, which"),
        (dict(rope__scaling__type="longrope"), "'longrope', which"),
        (dict(block_count=2**31), "block_count = 2147483648, and the limit is 1 to 1,024"),
        (dict(attention__head_count=0), "head_count = 0, and the limit is 1 to"),
        (dict(expert_count="6"), "expert_count = '6', which is of another type"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(keys, message, path):
    with pytest.raises(ValueError, match=message):
        config_of(opened(with_keys(path, **keys)))


def test_keys_that_change_nothing_pass(path):
    plain = config_of(opened(with_keys(path)))
    assert (
        config_of(opened(with_keys(path, vocab_size=128, expert_group_count=1, attention__causal=True)))
        == plain
    )


@pytest.mark.parametrize(
    ("after", "layout", "value", "message"),
    [
        (32, "<Q", lambda offset: offset ^ 32, "ffn_down_exps.weight starts at"),
        (
            28,
            "<I",
            lambda kind: gguf.GGMLQuantizationType.Q4_0,
            r"starts at [\d,]+, and the tensor before it ends at",
        ),
        (4, "<Q", lambda columns: 33, "not in whole blocks of Q8_0"),
        (0, "<I", lambda dimensions: 5, "5 dimensions, and the limit is 4"),
    ],
)
def test_tensors_must_abut(after, layout, value, message, path):
    data = bytearray(save_gguf(tiny("olmoe"), path, {"_exps": "Q8_0"}).read_bytes())
    at = data.index(name := b"blk.0.ffn_down_exps.weight") + len(name) + after
    struct.pack_into(layout, data, at, value(*struct.unpack_from(layout, data, at)))
    path.write_bytes(data)
    with pytest.raises(ValueError, match=message):
        opened(path)


@pytest.mark.parametrize(
    ("counts", "value", "message"),
    [
        ((0, 1), struct.pack("<IIQ", 9, 8, 1 << 40), "1,099,511,627,776 items in an array, and the limit is"),
        ((0, 1), struct.pack("<IIQ", 9, 8, 1 << 16), "runs past the file's end"),
        ((0, 1), struct.pack("<IIQ", 9, 9, 1), "unknown type 9"),
        ((0, 1), struct.pack("<IQ", 8, 1 << 40), "bytes in a string"),
        ((1 << 40, 0), b"", "tensors, and the limit is 65,536"),
        ((0, 1 << 40), b"", "keys, and the limit is 4,096"),
    ],
)
def test_sizes_have_limits(counts, value, message, path):
    path.write_bytes(b"GGUF" + struct.pack("<IQQQ", 3, *counts, 1) + b"k" + value)
    with pytest.raises(ValueError, match=message):
        opened(path)


def test_names_stay_text(path, cli):
    save_gguf(tiny("qwen3_moe"), path, edit=lambda tensors, _: tensors.update({"\x1b[2J": torch.ones(4)}))
    with pytest.raises(ValueError, match=r"such as \\x1b\[2J"):
        load(path)
    save_gguf(tiny("olmoe"), path, architecture="\x1b[2J")
    assert "\x1b" not in cli("explain", path, "--device", "gfx1100", status=2)


def test_stop_tokens_and_sampling_defaults(path, log):
    def extra(writer):
        writer.add_sampling_temp(0.7)
        writer.add_sampling_top_k(20)
        writer.add_sampling_mirostat(2)

    save_gguf(
        tiny("gpt_oss"), path, special=["<|endoftext|>", "<|end|>", "<|call|>", "<|return|>"], extra=extra
    )
    model = config_for(path).model_config
    assert model.try_get_generation_config()["eos_token_id"] == [127, 124, 126]
    assert model.get_diff_sampling_param() == dict(temperature=0.7, top_k=20)
    assert any("no default for general.sampling.mirostat" in line for line in log)


@pytest.mark.parametrize("fault", ["emptied", "damaged", "a file in its place", "full"])
def test_a_bad_cache_stops_nothing(fault, path, cache, monkeypatch):
    folder, write = (
        Path(config_for(with_keys(path), skip_tokenizer_init=False).model_config.model),
        Path.write_bytes,
    )
    whole = {each.name: each.read_bytes() for each in folder.iterdir()}
    for each in list(folder.iterdir()):
        each.write_text("{") if fault == "damaged" else each.unlink()
    if fault == "a file in its place":
        folder.rmdir()
        folder.touch()

    def write_bytes(target, data):
        if fault == "full" and cache in target.parents:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(target, data)

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    again = Path(config_for(path, skip_tokenizer_init=False).model_config.model)
    assert {each.name: each.read_bytes() for each in again.iterdir()} == whole
    assert json.loads(whole["config.json"])["model_type"] == "qwen3_moe"
