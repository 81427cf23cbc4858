"""Real vLLM models, loaded with their experts offloaded."""

import functools
import weakref
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import LoRAConfig

from tests.families import build
from tests.gguf_files import save_gguf, tiny
from tests.plugin.test_quantised import assert_blocks_match
from tests.producers import PRODUCERS, save_packed
from tests.quantised import save_fp8
from tests.real_vllm import config_for, load, runners_of
from tests.workers import Sleeper
from vllm_moe_plugin import settings
from vllm_moe_plugin.integrations.vllm.loading import offload
from vllm_moe_plugin.ops.backends import cpu
from vllm_moe_plugin.plan import memory
from vllm_moe_plugin.runners import Host
from vllm_moe_plugin.settings import RESIDENT, PluginError

pytestmark = pytest.mark.seam
LAYERS, LAYER_BYTES = 8, 6 * 3 * 64 * 32 * 4


def pool_of(model):
    return model.moe_plugin.pool


@pytest.fixture(autouse=True)
def half(monkeypatch):
    monkeypatch.setenv(RESIDENT, "0.5")


@pytest.fixture
def saved(tmp_path):
    (twin := build("olmoe", num_hidden_layers=LAYERS)).save_pretrained(tmp_path)
    return twin


@pytest.mark.parametrize("kind", ["FP8", "AWQ", "CT NVFP4 weight-only", "GGUF"])
def test_quantised_checkpoints(kind, tmp_path):
    path, twin = tmp_path, build("olmoe", hidden_size=128, intermediate_size=128).half()
    if kind == "GGUF":
        path = save_gguf(
            twin := tiny("olmoe").half(), tmp_path / "model.gguf", {"0.ffn.*_exps": "Q4_0", "_exps": "Q8_0"}
        )
    else:
        twin = save_fp8(twin, path) if kind == "FP8" else save_packed(twin, path, *PRODUCERS[kind][1:])
    model, config = load(path, dtype="float16")
    torch.manual_seed(1)  # tokens with no tie between two experts in fp16
    assert_blocks_match(model, config, twin)
    assert pool_of(model).entries == 6 and pool_of(model).counts().misses > 0


def test_the_card_holds_one_layer_at_a_time_and_the_host_each_byte_once(saved, tmp_path):
    pinned, held, create = [], [], offload.Loading.give_back_tables

    def watched(self, *args, **kwargs):
        create(self, *args, **kwargs)
        held.append(
            sum(each.untyped_storage().nbytes() for tables in self.tables.values() for each in tables)
        )

    with mock.patch.multiple(
        offload.Loading,
        give_back_tables=watched,
        in_host_memory=lambda _, table: pinned.append(table) or table,
    ):
        model, _ = load(tmp_path)
    assert len(held) == LAYERS and max(held) < 100
    assert sum(each.untyped_storage().nbytes() for each in pinned) == LAYERS * LAYER_BYTES
    assert {runner.routed_experts.w2_weight.data_ptr() for runner in runners_of(model)} < {
        each.data_ptr() for each in pinned
    }


def with_room(monkeypatch, layers):
    """A card with room for this many layers' experts, beside all else."""
    budget_of = offload.budget_of

    def with_that_room(*given):
        budget = budget_of(*given)
        return replace(budget, card=budget.all_but_experts + int(layers * LAYER_BYTES))

    monkeypatch.setattr(offload, "budget_of", with_that_room)


@pytest.mark.parametrize(
    ("room", "said"), [(8, "100% of the experts"), (5, "37.5% of the experts are resident: 18 of 48")]
)
def test_auto(saved, tmp_path, monkeypatch, log, room, said):
    monkeypatch.setenv(RESIDENT, "auto")
    with_room(monkeypatch, room)
    model, _ = load(tmp_path)
    pool = pool_of(model)
    assert any(said in line for line in log) and (pool is None or pool.nbytes <= room * LAYER_BYTES)
    assert {runner.routed_experts.quant_method.owned for runner in runners_of(model)} == {room < LAYERS}


def test_a_model_that_fits_is_held_once(saved, tmp_path, monkeypatch):
    monkeypatch.setenv(RESIDENT, "auto")
    built, make_room = [], offload.Loading.make_room
    monkeypatch.setattr(
        offload.Loading,
        "make_room",
        lambda own, model: built.append(weakref.ref(model.model)) or make_room(own, model),
    )
    model, _ = load(tmp_path, enforce_eager=False, compilation_config=dict(mode=2, backend="eager"))
    assert not model.model.do_not_compile and [each() for each in built] == [None]


def test_offloading_has_a_compiled_graph_of_its_own(saved, tmp_path, monkeypatch):
    keys = []
    for share in ("0.5", "1"):
        monkeypatch.setenv(RESIDENT, share)
        keys.append(load(tmp_path)[1].additional_config["moe_plugin_plan"])
    assert keys[0] != keys[1]


def test_host_memory_is_counted_for_every_stage_and_for_an_integrated_card(saved, tmp_path, monkeypatch):
    def gather(found, own, group):
        found[:] = own, own, ("another host", own[1])

    budget = offload.Budget(card=0, other_weights=100, working=10, layers=(1,) * 1000)
    assert (budget.host_bytes(0.5, integrated=False), budget.host_bytes(0.5, integrated=True)) == (1000, 1612)
    monkeypatch.setattr(offload, "get_world_group", lambda: SimpleNamespace(world_size=3, cpu_group=None))
    monkeypatch.setattr(torch.distributed, "all_gather_object", gather)
    monkeypatch.setattr(offload, "_free_host_bytes", lambda: 2 << 20)
    with pytest.raises(PluginError, match=r"need 2.2 MiB of host memory, and 2.0 MiB is free"):
        load(tmp_path)


def test_auto_leaves_room_for_the_context(saved, tmp_path, monkeypatch):
    budgets, budget = [], offload.budget_of
    monkeypatch.setattr(offload, "budget_of", lambda *given: budgets.append(budget(*given)) or budgets[-1])
    for length in (128, 256):
        config = config_for(tmp_path, max_model_len=length, max_num_batched_tokens=256)
        config.cache_config.kv_cache_memory_bytes = None
        with mock.patch("tests.real_vllm.config_for", return_value=config):
            load(tmp_path)
    keys_and_values = LAYERS * 128 * 2 * 64 * 4
    assert keys_and_values <= budgets[1].working - budgets[0].working <= 1.2 * keys_and_values


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (
            lambda patch: patch.setenv(RESIDENT, "0.02"),
            {},
            "1 of 48 experts, and a token needs 2.*at least 0.042",
        ),
        (functools.partial(with_room, layers=5), {}, r"at most 0.375 fits: 1.1 MiB of experts.*Use auto"),
        (functools.partial(with_room, layers=2), {}, "no room for a pool.*Lower --max-model-len"),
        (
            lambda patch: patch.setattr(
                offload.cpu_resource_utils, "get_available_memory", lambda: 1 << 19, False
            ),
            {},
            "need 1.1 MiB of host memory, and 0.5 MiB is free",
        ),
        (lambda patch: patch.setattr(Host, "offloads", False), {}, "cannot read host memory"),
        (lambda patch: patch.setenv(settings.BACKEND, "off"), {}, "is off; drop one"),
        (None, dict(data_parallel_size=2), "dp_size is 2"),
        (None, dict(cpu_offload_gb=4), "--cpu-offload-gb is 4"),
        (None, dict(offload_group_size=4), "--offload-group-size is 4"),
    ],
)
def test_refused_before_any_weight_is_read(saved, tmp_path, monkeypatch, change, options, message):
    (tmp_path / "model.safetensors").unlink()
    if change:
        change(monkeypatch)
    with pytest.raises(PluginError, match=f"{RESIDENT} is .*{message}"):
        load(tmp_path, **options)


def test_lora_is_refused(config):
    config.lora_config = LoRAConfig()
    with pytest.raises(PluginError, match="LoRA is on; merge"):
        offload.check_options(config)


@pytest.mark.parametrize(
    ("text", "share"), [("50%", 0.5), (" 0.25 ", 0.25), ("AUTO", "auto"), ("", 1), ("100%", 1)]
)
def test_the_setting(monkeypatch, text, share):
    monkeypatch.setenv(RESIDENT, text)
    assert settings.resident() == share


@pytest.mark.parametrize("text", ["0", "1.5", "half", "-1", "nan", "50", "0,5", "%"])
def test_a_bad_setting(monkeypatch, text):
    monkeypatch.setenv(RESIDENT, text)
    with pytest.raises(ValueError, match=f"is '{text}'; use auto, or a share above 0 and up to 1"):
        settings.resident()


def test_a_wrong_kernel_stops_start_up(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "_run", lambda layer, x, *_: torch.zeros_like(x))
    with pytest.raises(PluginError, match="experts are wrong"):
        load(tmp_path)


def test_a_deep_sleep_and_new_weights(tmp_path):
    (twin := build("olmoe")).save_pretrained(tmp_path)
    model, config = load(tmp_path)
    pool = pool_of(model)
    worker = Sleeper(model, config)
    assert_blocks_match(model, config, twin)
    counts = pool.counts()
    worker.sleep()
    worker.wake_up(["kv_cache"])
    assert pool.counts() == counts and (pool.partitions[0].state.owner == 1).all()
    worker.wake_up(["weights"])
    assert pool.counts() == counts
    assert_blocks_match(model, config, twin)
    table = twin.model.layers[1].mlp.experts.down_proj.neg_()
    model.load_weights(
        (f"model.layers.1.mlp.experts.{row}.down_proj.weight", each) for row, each in enumerate(table)
    )
    assert_blocks_match(model, config, twin)


def test_when_host_memory_is_short_whole_layers_stay_on_the_card(saved, tmp_path, monkeypatch, log):
    monkeypatch.setenv(RESIDENT, "auto")
    with_room(monkeypatch, 7)
    monkeypatch.setattr(offload, "_free_host_bytes", lambda: int(7.5 * LAYER_BYTES))  # a sixth stays free
    with mock.patch.object(offload.Loading, "in_host_memory", side_effect=lambda table: table) as pinned:
        model, config = load(tmp_path)
    assert sum(call.args[0].nbytes for call in pinned.call_args_list) == 6 * LAYER_BYTES
    assert [each._moe_plugin.kernels.record.offloaded for each in runners_of(model)] == [False] * 2 + [
        True
    ] * 6
    assert pool_of(model).nbytes == 5 * LAYER_BYTES and "2 more layers are on the card" in str(log)
    assert_blocks_match(model, config, saved)


def test_gpt_oss_120b_on_a_radeon_and_a_scale_model_of_it(cli, tmp_path, monkeypatch, capsys):
    from transformers import GptOssConfig

    sizes = dict(architectures=["GptOssForCausalLM"], quantization_config=dict(quant_method="mxfp4"))
    GptOssConfig(**sizes).save_pretrained(tmp_path / "120b")  # its defaults are that model's
    monkeypatch.setenv(RESIDENT, "auto")
    flags = "--device", "RX 7900 XTX", "--host-memory", 64, "--max-model-len", 16384, "--json"
    plan = cli("explain", tmp_path / "120b", *flags)["memory"]
    assert plan["expert_bytes"] > 54 << 30 >= plan["host_bytes"] and plan["whole_layers"] == 2
    assert all(each["cpu"] > 1.3 * each["copy"] for each in plan["modelled_tokens_per_second"][:2])

    build("olmoe", num_hidden_layers=36).save_pretrained(tmp_path)
    layer = plan["host_bytes"] / 34
    with_room(
        monkeypatch, (plan["usable_bytes"] - plan["other_weight_bytes"] - plan["working_bytes"]) / layer
    )
    monkeypatch.setattr(offload, "_free_host_bytes", lambda: (64 << 30) / layer * LAYER_BYTES)
    monkeypatch.setattr(memory, "HOST_RESERVE", memory.HOST_RESERVE / layer * LAYER_BYTES)
    with capsys.disabled():  # vLLM 0.30 needs a real stdout to make its first process group
        pool = pool_of(load(tmp_path)[0])
    assert len(pool.layers) == 34 and abs(pool.entries - plan["resident_share"] * pool.total) < 1


def test_misses_on_the_cpu_need_a_pool_and_the_triton_back_end(saved, tmp_path, monkeypatch):
    monkeypatch.setenv(settings.MISSES, "cpu")
    with pytest.raises(PluginError, match="needs the triton back end"):
        load(tmp_path)
    monkeypatch.delenv(RESIDENT)
    with pytest.raises(ValueError, match="nothing is offloaded"):
        load(tmp_path)
