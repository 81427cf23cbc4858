"""A loader that goes wrong in the same way in every layer is caught in a model of 24."""

import itertools
import random
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.fused_moe import RoutedExperts

from tests.families import build
from tests.producers import PRODUCERS, save_gpt_oss, save_packed
from tests.quantised import save_fp8
from tests.real_vllm import load
from vllm_moe_plugin.integrations.vllm import startup
from vllm_moe_plugin.integrations.vllm.loading import stored
from vllm_moe_plugin.integrations.vllm.loading.checkpoint.mismatch import Mismatch
from vllm_moe_plugin.integrations.vllm.loading.checkpoint.sampling import Sampling, sampled_rows

LAYERS = 24
EXPERTS = 32
SIZE = 64  # both the hidden size and the width
SHARDS = ("w1", "w2", "w3")


@pytest.fixture(scope="module", params=["bf16", pytest.param("CT MXFP4", marks=pytest.mark.slow)])
def folder(request, tmp_path_factory):
    model = build("olmoe", num_hidden_layers=LAYERS, num_experts=EXPERTS, intermediate_size=SIZE).bfloat16()
    folder = tmp_path_factory.mktemp("model")
    save_packed(
        model, folder, *(PRODUCERS[request.param][1:] if request.param in PRODUCERS else (None, None))
    )
    return folder


def some_rows(draw):
    count = draw.randint(8, SIZE // 2)
    first = draw.randint(0, SIZE - count)
    return slice(first, first + count)


def swapped_experts(draw):
    first, second = draw.sample(range(EXPERTS), 2)
    swap = {first: second, second: first}
    return lambda load, param, tensor, name, shard, expert: load(
        param, tensor, name, shard, swap.get(expert, expert)
    )


def swapped_gate_and_up(draw):
    victim = draw.randrange(EXPERTS)

    def spoiled(load, param, tensor, name, shard, expert):
        other = dict(w1="w3", w3="w1").get(shard, shard)
        return load(param, tensor, name, other if expert == victim else shard, expert)

    return spoiled


def shifted(draw):
    victim = draw.choice(SHARDS), draw.randrange(EXPERTS)
    axis = draw.randrange(2)

    def spoiled(load, param, tensor, name, shard, expert):
        return load(param, tensor.roll(1, axis) if (shard, expert) == victim else tensor, name, shard, expert)

    return spoiled


def skipped_tensor(draw):
    victim = draw.choice(SHARDS), draw.randrange(EXPERTS)
    return lambda load, *given: given[3:] == victim or load(*given)


def skipped_rows(draw):
    victim = draw.choice(SHARDS), draw.randrange(EXPERTS)
    rows = some_rows(draw)

    def spoiled(load, param, tensor, name, shard, expert):
        skipped = param.data[expert, SIZE * (shard == "w3") :][rows]
        before = skipped.clone()
        load(param, tensor, name, shard, expert)
        if (shard, expert) == victim and "scale" not in name:
            skipped.copy_(before)
        return True

    return spoiled


def zeroed_rows(draw):
    """Of every expert."""
    victim = draw.choice(SHARDS)
    rows = some_rows(draw)

    def spoiled(load, param, tensor, name, shard, expert):
        if shard == victim:
            tensor = tensor.clone()
            tensor[rows] = 0
        return load(param, tensor, name, shard, expert)

    return spoiled


SPOILERS = (swapped_experts, swapped_gate_and_up, shifted, skipped_tensor, skipped_rows, zeroed_rows)


@pytest.fixture(autouse=True)
def only_loading(monkeypatch):
    monkeypatch.setattr(startup, "adoption", mock.Mock())


def test_the_loader_as_it_is_passes(folder, log):
    load(folder, dtype="bfloat16")
    assert f"moe plugin: {LAYERS}/{LAYERS} layers equal the checkpoint" in log


@pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=pytest.mark.slow) for each in range(1, 10))])
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_a_spoiled_loader_is_caught(folder, spoiler, seed, monkeypatch):
    spoiled = spoiler(random.Random(f"{spoiler.__name__} {seed}"))
    right = RoutedExperts.weight_loader

    def weight_loader(self, param, loaded_weight, weight_name, shard_id, expert_id, return_success=False):
        spoiled(right.__get__(self), param, loaded_weight, weight_name, shard_id, expert_id)
        return True

    monkeypatch.setattr(RoutedExperts, "weight_loader", weight_loader)
    with pytest.raises(Mismatch, match="does not equal its checkpoint.*VLLM_MOE_PLUGIN_BACKEND=off"):  # noqa: RUF043
        load(folder, dtype="bfloat16")


def test_a_model_that_confuses_two_experts_is_caught(folder, monkeypatch):
    """The layer is then told the wrong number, and loads rightly what it is given."""
    mapping = RoutedExperts.build_expert_params_mapping

    def confused(*args, **kwargs):
        swap = {4: 9, 9: 4}
        return [
            (*names, swap.get(expert, expert), shard) for *names, expert, shard in mapping(*args, **kwargs)
        ]

    monkeypatch.setattr(RoutedExperts, "build_expert_params_mapping", staticmethod(confused))
    with pytest.raises(Mismatch, match="were not loaded in the order of their numbers"):
        load(folder, dtype="bfloat16")


@pytest.mark.parametrize("experts", [1, 7, 48, 128, 384, 512])
def test_24_layers_sample_every_expert_and_leave_no_long_run_of_rows(experts):
    turns = [Sampling(position).turns(range(experts)) for position in range(LAYERS)]
    assert {expert for each in turns for expert in each} == set(range(experts))
    own = range(704, 1408)
    starts = sorted({sampled_rows(turn, own, 2816).start for each in turns for turn in each.values()})
    assert (starts[0], starts[-1]) == (704, 1392)
    assert max(later - earlier for earlier, later in itertools.pairwise(starts)) <= (
        32 if experts > 1 else 64
    )


def without(folder, *endings):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    kept = {name: each for name, each in tensors.items() if not name.endswith(endings)}
    assert len(kept) == len(tensors) - len(endings)
    save_file(kept, folder / "model.safetensors")


@pytest.mark.seam
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("olmoe", "gate.weight"),
        ("deepseek_v3", "gate.weight"),
        ("deepseek_v3", "gate.e_score_correction_bias"),
        ("deepseek_v3", "shared_experts.up_proj.weight"),
        ("qwen2_moe", "shared_expert_gate.weight"),
        ("qwen2_moe", "shared_expert.down_proj.weight"),
    ],
)
def test_a_part_of_the_block_that_the_file_lacks(family, name, tmp_path):
    """vLLM looks for missing weights only in a model that is not quantised."""
    save_packed(build(family).bfloat16(), tmp_path, *PRODUCERS["CT MXFP4"][1:])
    without(tmp_path, f"layers.1.mlp.{name}")
    with pytest.raises(Mismatch, match=rf"layers\.1\.mlp\..*{name.rpartition('.')[2]} was never written"):
        load(tmp_path, dtype="bfloat16")


@pytest.mark.seam
@pytest.mark.parametrize(
    "names", [("experts.gate_up_proj_bias", "experts.down_proj_bias"), ("router.bias",)], ids=str
)
def test_biases_that_gpt_oss_lacks(names, tmp_path):
    save_gpt_oss(tmp_path)
    without(tmp_path, *(f"layers.1.mlp.{name}" for name in names))
    with pytest.raises(Mismatch, match=r"layers\.1\.mlp.* bias.* was never|bias( of expert \d)? was never"):
        load(tmp_path, dtype="bfloat16")


def test_a_static_input_scale_that_the_file_lacks(tmp_path):
    save_fp8(build("olmoe").half(), tmp_path, "static tensor")
    without(tmp_path, "layers.1.mlp.experts.2.down_proj.input_scale")
    with pytest.raises(Mismatch, match="w2_input_scale of expert 2 was never written"):
        load(tmp_path, dtype="float16")


def test_tensors_that_cannot_be_decoded_are_not_compared_and_stop_nothing(tmp_path, monkeypatch, log):
    build("olmoe").save_pretrained(tmp_path)
    monkeypatch.setattr(stored, "decoded", lambda *_: torch.ones(3) @ torch.ones(4))
    load(tmp_path)
    assert any("2/2 layers are not compared with the checkpoint: the plugin cannot" in line for line in log)
