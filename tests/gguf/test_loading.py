"""Loading GGUF files into real vLLM models, and reading them with the command."""

import itertools
import os
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import gguf
import pytest
import torch

from tests.gguf_files import save_gguf, tiny
from tests.plugin.test_quantised import assert_blocks_match
from tests.ranks import on_ranks
from tests.real_vllm import config_for, load, runners_of, step
from tests.samples import assert_close, sample
from vllm_moe_plugin.integrations.gguf.loader import linear as packed_linear
from vllm_moe_plugin.integrations.gguf.loader import quantisation
from vllm_moe_plugin.integrations.vllm.upstream.rival import Upstream
from vllm_moe_plugin.ops.backends.linear import PackedMatrix
from vllm_moe_plugin.ops.measure import contest, linear
from vllm_moe_plugin.ops.measure.timing import Timing
from vllm_moe_plugin.settings import PluginError


def typed(gate, up, down):
    return {"1.ffn_gate_exps": gate, "1.ffn_up_exps": up, "1.ffn_down_exps": down, "_exps": "Q8_0"}


@pytest.mark.seam
@pytest.mark.parametrize("types", ["Q5_1 Q5_1 Q4_1", "Q4_0 Q4_0 F16", "BF16 F16 F32", "MXFP4 Q4_0 MXFP4"])
def test_types_differ_by_layer_and_projection(types, path, monkeypatch):
    monkeypatch.setenv("VLLM_MOE_PLUGIN_BACKEND", "triton")
    save_gguf(twin := tiny("olmoe"), path, typed(*types.split()))
    assert_blocks_match(*load(path), twin)


@pytest.mark.parametrize(
    ("types", "is_rival"),
    [("Q4_0 Q4_0 Q8_0", True), ("F16 F16 F16", False), ("Q8_0 Q8_0 BF16", False), ("F32 F32 Q4_0", False)],
)
def test_that_plugins_loop_over_plain_experts_is_no_rival_and_no_fallback(types, is_rival, path):
    """It reads each token's ids back from the card, which breaks a graph's capture."""
    model, config = load(save_gguf(tiny("olmoe"), path, typed(*types.split())))
    quantised, runner = runners_of(model)
    assert Upstream(quantised, config, torch.device("cpu")).name == "GGUFMoEMethod"
    assert bool(Upstream(runner, config, torch.device("cpu")).name) == is_rival
    assert runner.routed_experts.quant_method.owned != is_rival


def test_plain_experts_are_refused_where_only_that_loop_could_run_them(path):
    save_gguf(tiny("olmoe"), path, {"_exps": "F16"})
    with pytest.raises(
        ValueError, match="only the plugin's kernels run GGUF experts with F16, and --moe-backend"
    ):
        load(path, moe_backend="triton")


def test_gate_and_up_in_one_tensor(path):
    def fuse(tensors, values):
        gate, up = (tensors.pop(f"blk.0.ffn_{each}_exps.weight") for each in ("gate", "up"))
        tensors["blk.0.ffn_gate_up_exps.weight"] = torch.cat([gate, up], 1)

    save_gguf(twin := tiny("olmoe"), path, edit=fuse)
    assert_blocks_match(*load(path), twin)


DENSE_TYPES = {"attn_v\\.": "Q5_0", "1.attn_k\\.": "F16", "gate_inp|conv1d|_b\\.": "F32", "": "Q8_0"}


def packed_beside_decoded(path, **options):
    """Decoded, the `gguf` library's values go through vLLM's own loader."""
    with mock.patch.object(quantisation, "packed_modules", lambda *_: {}):
        decoded = dict(load(path, **options)[0].named_modules())
    packed = {
        name: each for name, each in load(path, **options)[0].named_modules() if hasattr(each, "packed_0")
    }
    assert len(packed) > 2
    for (name, module), tokens in zip(packed.items(), itertools.cycle((1, 5, 70))):
        x = torch.randn(tokens, decoded[name].weight.shape[1])
        assert not any(matrix.others for matrix in module.quant_method.matrices)
        assert_close(module.quant_method.apply(module, x), x @ decoded[name].weight.T)


@pytest.mark.seam
@pytest.mark.parametrize(
    "family", ["mixtral", "deepseek_v3", "gpt_oss", "qwen3_next", "qwen3_5_moe_text", "gemma4_text"]
)
def test_dense_matrices_stay_packed(family, path, monkeypatch):
    monkeypatch.setenv("VLLM_MOE_PLUGIN_BACKEND", "triton" if family == "mixtral" else "auto")
    packed_beside_decoded(save_gguf(tiny(family), path, DENSE_TYPES))


@pytest.mark.parametrize(("up", "types"), [("Q8_0", ["Q8_0"]), ("Q4_0", ["Q8_0", "Q4_0"])])
def test_a_shared_experts_packed_parts_are_views_in_row_order(up, types, path):
    save_gguf(twin := tiny("deepseek_v3"), path, {"up_shexp": up, "gate_shexp": "Q8_0"})
    ours = load(path)[0].model.layers[1].mlp.shared_experts
    theirs = twin.model.layers[1].mlp.shared_experts
    parts = ours.gate_up_proj.quant_method.packed_parts(ours.gate_up_proj)
    assert [each.ggml_type for each in parts] == types
    assert {each.data.data_ptr() for each in parts} < {
        each.data_ptr() for each in ours.gate_up_proj.parameters()
    }
    decoded = torch.cat([each.decode(0, torch.float32) for each in parts])
    torch.testing.assert_close(decoded, torch.cat([theirs.gate_proj.weight, theirs.up_proj.weight]))
    assert torch.equal(ours.down_proj.weight, theirs.down_proj.weight)  # in F32, so not packed


def packed_on_two_ranks(paths):
    for path in paths:
        packed_beside_decoded(path, tensor_parallel_size=2)


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
def test_dense_matrices_stay_packed_under_tp(tmp_path):
    sizes = dict(intermediate_size=64, moe_intermediate_size=64, num_key_value_heads=1)
    families = "mixtral", "glm4_moe", "qwen3_5_moe_text"
    paths = [save_gguf(tiny(each, **sizes), tmp_path / f"{each}.gguf", DENSE_TYPES) for each in families]
    on_ranks(2, packed_on_two_ranks, paths)


def test_the_weights_held_are_the_files(path):
    sizes = dict(hidden_size=256, head_dim=128, moe_intermediate_size=64)
    model, _ = load(save_gguf(tiny("qwen3_moe", **sizes), path, {"": "Q4_0"}), dtype="bfloat16")
    held = sum(each.nbytes for name, each in model.named_parameters() if "embed" not in name)
    stored = sum(each.n_bytes for each in gguf.GGUFReader(path).tensors if "embd" not in each.name)
    assert stored <= held < 1.1 * stored


def test_a_dense_kernel_serves_only_where_it_is_right_and_no_slower(monkeypatch):
    table = sample(1, 1, format="Q4_K", top_k=1, width=256)[1].down
    right = table.decode(0, torch.float32).T.__rmatmul__
    products = dict(plugin=lambda x: right(x) * (len(x) != 16), rival=lambda x: right(x) * (len(x) < 512))
    ours = iter([1.04, 1.06])

    def timed(contenders, *_, **__):
        return [Timing(each, 0, 0) for each in ((next(ours), 1) if len(contenders) > 1 else (1,))]

    monkeypatch.setattr(contest, "time_side_by_side", timed)
    standings = linear.race(table, products, torch.float32, contest.Clock(torch.device("cpu")))
    won = {edge: each.ranked[0].subject for edge, each in standings.items()}
    assert won == {1: "plugin", 16: "rival", 64: "rival", 512: "plugin"}


@pytest.mark.parametrize("fault", ["wrong", "out of memory"])
def test_a_dense_kernel_that_fails_is_dropped_aloud_and_a_wrong_one_stops_the_flag(
    fault, path, monkeypatch, log
):
    def broken(matrix, x):
        if fault == "out of memory":
            raise torch.OutOfMemoryError("the card is full")
        return x.new_zeros(len(x), matrix.table.shape[1])

    monkeypatch.setattr(PackedMatrix, "ours", broken)
    monkeypatch.setattr(packed_linear, "_winners", {})
    save_gguf(
        twin := tiny("qwen2_moe", shared_expert_intermediate_size=64), path, {"gate_inp": "F32", "": "Q8_0"}
    )
    flagged = dict(additional_config={"plugins": ["moe"]})
    if fault == "wrong":
        with pytest.raises(
            PluginError, match=r"Q8_0 matrices of .*, the plugin's kernel is wrong at 1 tokens"
        ):
            load(path, **flagged)
    assert_blocks_match(*load(path, **flagged if fault != "wrong" else {}), twin)
    assert any("the plugin's kernel is dropped" in line for line in log)


@pytest.mark.parametrize(
    "types", [{"gate_inp": "F32", "": "Q8_0"}, {"gate_inp": "F32", "_exps": "F16", "": "Q4_0"}]
)
def test_a_packed_shared_expert_joins_the_experts_launches(types, path, monkeypatch):
    """The plugin owns experts in F16."""
    monkeypatch.setenv("VLLM_MOE_PLUGIN_BACKEND", "triton")
    save_gguf(twin := tiny("qwen2_moe", shared_expert_intermediate_size=64), path, types)
    model, config = load(path)
    with mock.patch.object(PackedMatrix, "__call__", side_effect=AssertionError("it ran apart")):
        assert_blocks_match(model, config, twin)


def test_draft_layers_are_named(path, log):
    def add(tensors, values):
        values.update(block_count=4, nextn_predict_layers=1)
        tensors["blk.3.nextn.enorm.weight"] = torch.ones(64)

    load(save_gguf(tiny("glm4_moe"), path, edit=add))
    assert any("only as an MTP draft" in line and "blk.3.nextn.enorm.weight" in line for line in log)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blk.1.attn_v.weight": None}, r"leaves 1 parameters empty.*layers.1.self_attn.qkv_proj"),
        ({"blk.1.ffn_up_exps.weight": None}, "has no tensor blk.1.ffn_up_exps.weight"),
        ({"blk.1.novel.weight": torch.ones(4)}, "no place for, such as blk.1.novel.weight"),
        ({"blk.2.attn_norm.weight": torch.ones(64)}, "no place for, such as blk.2.attn_norm.weight"),
        (
            {"blk.1.attn_output.bias": torch.ones(64)},
            "tensors, such as blk.1.attn_output.bias",
        ),
        ({"blk.1.ffn_up_exps.bias": torch.ones(6, 32)}, r"ffn_up_exps.bias of shape \(6, 32\).*has none"),
    ],
)
def test_nothing_is_skipped(change, message, path):
    def edit(tensors, values):
        for name, tensor in change.items():
            tensors.pop(name) if tensor is None else tensors.update(change)

    with pytest.raises(ValueError, match=message):
        load(save_gguf(tiny("qwen3_moe"), path, edit=edit))


def truncated(path, share):
    os.truncate(save_gguf(tiny("olmoe"), path), int(path.stat().st_size * share))
    return path


def without_a_part(path):
    first = save_gguf(tiny("olmoe"), path, split_max_tensors=10)
    first.with_name(first.name.replace("00001-of", "00002-of")).unlink()
    return first


def with_type(path, type_id):
    name = b"blk.1.ffn_down_exps.weight"
    data = bytearray(save_gguf(tiny("olmoe", intermediate_size=256), path).read_bytes())
    struct.pack_into("<I", data, data.index(name) + len(name) + 4 + 3 * 8, type_id)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: truncated(path, 0.9), "is truncated at"),
        (lambda path: truncated(path, 0.002), "truncated or damaged GGUF header"),
        (lambda path: truncated(path, 0), "truncated or damaged GGUF header"),
        (without_a_part, "00002-of-00003.gguf is missing"),
        (lambda path: save_gguf(tiny("olmoe"), path, split_max_tensors=10).rename(path), "is one of 3 parts"),
        (lambda path: with_type(path, 199), "blk.1.ffn_down_exps.weight in the unknown ggml type 199"),
        (
            lambda path: save_gguf(tiny("olmoe", intermediate_size=256), path, {"1.ffn_down_exps": "TQ2_0"}),
            "blk.1.ffn_down_exps.weight in TQ2_0",
        ),
        (lambda path: save_gguf(tiny("olmoe"), path, architecture="novel"), "architecture 'novel'"),
    ],
)
def test_a_bad_file_is_named_before_any_model_is_built(make, message, path, cli):
    path = make(path)
    assert message in cli("explain", path, "--device", "gfx1100", status=2)
    with pytest.raises(ValueError, match=message):
        config_for(path)


def test_the_original_models_config_with_its_own_quantisation(path):
    save_gguf(twin := tiny("gpt_oss"), path, {"_exps": "MXFP4"})
    twin.config.quantization_config = dict(quant_method="mxfp4")
    twin.config.save_pretrained(original := path.parent / "original")
    model, config = load(path, tokenizer=str(original), dtype="bfloat16")
    x = torch.randn(1, 3, 64).bfloat16()
    with step(config):
        assert_close(model.model.layers[1].mlp(x[0]), twin.model.layers[1].mlp(x.float())[0][0])


def test_explain_shows_each_mix_of_types(path, cli):
    save_gguf(tiny("glm4_moe"), path, typed("Q4_0", "MXFP4", "Q5_1"))
    layers = cli("explain", path, "--device", "gfx1100", "--json")["layers"]
    assert [(each["count"], each["format"].split()[0]) for each in layers] == [
        (1, "Q4_0+MXFP4/Q5_1"),
        (1, "Q8_0"),
    ]


@pytest.mark.slow
def test_check_and_bench_show_each_mix(path, cli):
    save_gguf(tiny("olmoe"), path, typed("Q4_0", "MXFP4", "Q5_1"))
    assert "Q4_0+MXFP4/Q5_1" in cli("check", path, "--backend", "triton")
    results = cli("bench", path, "--backend", "torch", "--tokens", 1, "--json")["results"]
    assert {each["format"] for each in results if each["timing"]} == {"Q8_0", "Q4_0+MXFP4/Q5_1"}


def hollow(path, experts):
    """A file whose tensors take no room on the disk."""
    model = tiny("qwen3_moe")
    reader, writer = (
        gguf.GGUFReader(save_gguf(model, path.with_name("seed.gguf"))),
        gguf.GGUFWriter(path, "qwen3moe"),
    )
    for key, field in reader.fields.items():
        if key.startswith("qwen3moe."):
            sizes = {"qwen3moe.expert_count": experts, "qwen3moe.embedding_length": 8192}
            writer.add_key_value(key, sizes.get(key, field.contents()), field.types[0])
    writer.add_key_length(model.config.hidden_size // model.config.num_attention_heads)
    total = 0
    for each in reader.tensors:
        shape = (experts, 8192, 8192) if "_exps" in each.name else each.data.shape
        writer.add_tensor_info(each.name, shape, each.data.dtype, size := 4 * torch.Size(shape).numel())
        total += size + -size % 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + -path.stat().st_size % 32 + total)
    return path


@pytest.mark.slow
def test_explain_takes_no_more_memory_for_100_gb(path):
    def peak_kib(path):
        command = [Path(sys.executable).with_name("vllm-moe"), "explain", path, "--device", "gfx1100"]
        # Through a small process, because a child's peak starts at its parent's.
        script = "import os, resource, sys; assert not os.spawnv(0, sys.argv[1], sys.argv[1:]); "
        script += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        return int(subprocess.check_output([sys.executable, "-c", script, *command]).split()[-1])

    small, large = peak_kib(save_gguf(tiny("qwen3_moe"), path)), peak_kib(hollow(path, 64))
    print(f"{small >> 10} MiB for a small file, and {large >> 10} for {path.stat().st_size / 1e9:.0f} GB")
    assert path.stat().st_size > 100e9 and large < 1.03 * small
