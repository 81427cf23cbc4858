"""Will it act on my model, is it acting now, and what did it gain?"""

import asyncio
import json
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import prometheus_client
import pytest
import torch

import vllm_moe_plugin
from tests.samples import contender
from vllm_moe_plugin.integrations.vllm import metrics, report
from vllm_moe_plugin.ops import Routing
from vllm_moe_plugin.ops.backends.base import ANY_COUNT, KernelConfig
from vllm_moe_plugin.ops.measure import bench, offload
from vllm_moe_plugin.ops.spec import Shape, make_activation
from vllm_moe_plugin.plan.plan import Plan, Span
from vllm_moe_plugin.plan.record import LayerRecord
from vllm_moe_plugin.tools import bench as bench_verb
from vllm_moe_plugin.tools import config, layers, main

R1 = Path(__file__).parents[1] / "stored/deepseek-r1.json"
FP8 = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
AWQ = dict(quant_method="awq", bits=4, group_size=128)
INT4 = {"all": dict(targets=["Linear"], weights=dict(num_bits=4, group_size=128, symmetric=False))}


@pytest.fixture
def explain(cli, tmp_path, monkeypatch):
    """With Qwen3-30B-A3B's layers in place of the child that builds the model."""
    record = LayerRecord(Shape(128, 2048, 768, 8), make_activation("silu", True, False), Routing(8))
    found = [layers.Layer(record, name=f"model.layers.{place}.mlp.experts") for place in range(48)]
    monkeypatch.setattr(layers, "_inspect", lambda *_: layers.Built(found, 1_500_000_000))

    def run(*flags, scheme=None, status=0):
        (tmp_path / "config.json").write_text(
            json.dumps(dict(model_type="qwen3_moe", quantization_config=scheme))
        )
        return cli("explain", tmp_path, *flags, status=status)

    return run


@pytest.mark.parametrize(
    ("name", "target", "gib"),
    [
        ("MI300X", "gfx942", 192),
        ("AMD Instinct mi325x", "gfx942", 256),
        ("rx 7900 xtx", "gfx1100", 24),
        ("Radeon RX 7900 XT", "gfx1100", 20),
        ("Gaudi 3", "gaudi3", 128),
        ("GFX950", "gfx950", 288),
    ],
)
def test_a_card_by_its_name(explain, name, target, gib):
    found = explain("--device", name, "--json")
    assert (found["device"], found["memory"]["card_bytes"]) == (target, gib << 30)


def test_a_model_that_does_not_fit(explain, monkeypatch):
    found = explain("--device", "rx 7900 xtx", "--json")
    experts, memory = 48 * 128 * 3 * 2048 * 768 * 2, found["memory"]
    assert (found["layers"][0]["path"], memory["expert_bytes"], memory["host_bytes"]) == (
        "does not fit",
        experts,
        experts,
    )
    room = 0.92 * 24 * 2**30 - 3e9 - 4 * 2**30
    assert memory["resident_share"] == pytest.approx(room / experts - 2 / 48, abs=0.001)
    said = explain("--device", "rx 7900 xtx")
    assert (
        "fast path" not in said
        and "VLLM_MOE_PLUGIN_RESIDENT=auto" in said
        and "54.0 GiB of host memory" in said
    )
    assert explain("--device", "rx 7900 xtx", "--ep", 4, "--json")["layers"][0]["path"] == "fast path"
    for share, path in (
        ("auto", "fast path, offloaded"),
        ("20%", "fast path, offloaded"),
        ("0.5", "does not fit"),
    ):
        monkeypatch.setenv("VLLM_MOE_PLUGIN_RESIDENT", share)
        assert explain("--device", "rx 7900 xtx", "--json")["layers"][0]["path"] == path


@pytest.mark.slow
def test_deepseek_r1_on_one_radeon(cli):
    said = cli("explain", R1, "--device", "gfx1100")
    assert "fast path" not in said and "VLLM_MOE_PLUGIN_RESIDENT" in said and "609" in said


@pytest.mark.parametrize(
    ("scheme", "plain"),
    [
        (FP8 | dict(ignored_layers=["model.layers.1.mlp.experts", "model.layers.2.mlp.gate"]), 1),
        (FP8 | dict(modules_to_not_convert=["model.language_model.layers.1", "lm_head"]), 1),
        (AWQ | dict(modules_to_not_convert=["gate", "model.layers.4*"]), 9),
        (AWQ | dict(quant_method="gptq", dynamic={r"-:.*layers\.[01]\..*": {}}), 2),
        (
            dict(
                quant_method="compressed-tensors",
                config_groups=INT4,
                ignore=["re:.*gate$", r"re:.*\.47\.mlp.*"],
            ),
            1,
        ),
        (
            dict(
                quant_method="modelopt", quantization=dict(quant_algo="NVFP4", exclude_modules=["*.3.mlp.*"])
            ),
            1,
        ),
    ],
)
def test_layers_that_a_checkpoint_leaves_unquantised(explain, scheme, plain):
    found = explain("--device", "MI300X", "--json", scheme=scheme)["layers"]
    assert {each["format"].startswith("bf16"): each["count"] for each in found} == {
        True: plain,
        False: 48 - plain,
    }


def test_aiter_and_lora(explain):
    def layer(*flags, **scheme):
        return explain(*flags, "--json", **scheme)["layers"][0]

    shuffled = layer("--device", "MI300X", "--aiter", scheme=FP8)
    assert shuffled["format"].startswith("aiter_fp8_block128") and shuffled["rival"].startswith("AITER")
    assert layer("--device", "W7900", "--aiter", scheme=FP8)["format"].startswith("fp8")
    assert (
        "AITER"
        in layer("--device", "MI355X", "--aiter", "--tp", 4, scheme=dict(quant_method="mxfp4"))["reason"]
    )
    assert layer("--device", "MI300X", "--lora")["reason"] == "LoRA is on"


def test_a_config_as_people_save_it(tmp_path):
    def quoted(value):
        if isinstance(value, dict | list):
            return (
                dict(zip(value, map(quoted, value.values()), strict=True))
                if isinstance(value, dict)
                else list(map(quoted, value))
            )
        return json.dumps(value) if isinstance(value, int | float) else value

    clean = json.loads(R1.read_text()) | dict(transformers_version="5.0", rms_norm_eps=1e-6)
    (tmp_path / "clean.json").write_text(json.dumps(clean))
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "saved.json").write_text(json.dumps(quoted(clean), indent=1), encoding, newline="\r\n")
        saved, expected = (config.read_config(str(tmp_path / name)) for name in ("saved.json", "clean.json"))
        assert json.dumps(saved) == json.dumps(expected) and saved["transformers_version"] == "5.0"


def test_the_version():
    said = subprocess.check_output([sys.executable, "-m", "vllm_moe_plugin", "--version"], text=True)
    assert said == f"vllm-moe {vllm_moe_plugin.__version__}\n" == "vllm-moe 0.3.0\n"


def test_the_guards_findings_as_metrics():
    won = Span(4, (KernelConfig("triton"),), our_us=(10.0, 12.0), upstream_us=20.0)
    lost = Span(ANY_COUNT, reason='too "slow"\n', by_choice=True, our_us=(30.0,), upstream_us=20.0)
    model = torch.nn.Module()
    vars(model)[report.REPORT] = report.Report(
        [Plan((won, lost))] * 2 + [Plan.left("LoRA is on")], "triton", "gfx942", 1
    )
    metrics.instruments().show(
        "m", report.worker_report(SimpleNamespace(rank=3, get_model=lambda: model)), {}
    )

    def value(name, **labels):
        return prometheus_client.REGISTRY.get_sample_value(
            f"vllm_moe_{name}", dict(model_name="m", rank="3", **labels)
        )

    assert [value("layers", backend=name) for name in ("triton", "vllm")] == [2, 1]
    assert [value("guard_time_ratio", tokens=each) for each in ("1-4", "5+")] == [0.5, 1.5]
    assert value("upstream_layers", tokens="5+", reason=lost.reason) == 2
    assert value("upstream_layers", tokens="1+", reason="LoRA is on") == 1


def test_scrapes_share_one_request_and_hold_no_engine(monkeypatch):
    class Engine:
        engine_core, errored, asked = None, False, 0

        async def collective_rpc(self, method):
            self.asked += 1
            await busy.wait()
            return []

    async def scraped():
        engine = Engine()
        engine.statistics = metrics.Statistics(engine)
        engine.statistics.publish()
        for _ in range(30):
            await asyncio.to_thread(metrics.instruments().collect)
        busy.set()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        return engine.asked, weakref.ref(engine)

    busy = asyncio.Event()
    monkeypatch.setattr(metrics, "SCRAPE_SECONDS", 0.001)
    asked, engine = asyncio.run(scraped())
    assert (asked, engine()) == (1, None)


def test_a_files_text_stays_text(explain):
    said = explain("--device", "MI300X", scheme=dict(quant_method="\x1b[2J"))
    assert "\x1b" not in said and r"\x1b[2j" in said


@pytest.fixture
def timed(cli, monkeypatch, capsys):
    monkeypatch.setattr(bench, "ROTATED_BYTES", 100_000)
    monkeypatch.setattr(bench, "SAMPLES", 1)

    def run(*flags, status=0):
        assert main(["bench", "tiny", "--backend", "torch", "--json", *map(str, flags)]) == status
        out, err = capsys.readouterr()
        return json.loads(out), err

    return run


def test_bench_shows_progress_and_takes_a_choice_of_rivals(timed):
    found, said = timed("--tokens", 1, "--rivals", "GROUPED_MM")
    assert {each["contender"] for each in found["results"]} == {"plugin", "transformers grouped_mm"}
    assert "2/2" in said
    assert {each["contender"] for each in timed("--tokens", 1, "--rivals")[0]["results"]} == {"plugin"}
    assert "'aiter'; those installed" in timed("--rivals", "aiter", status=2)[1]


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
def test_bench_keeps_its_points(timed, monkeypatch, failure):
    def rival(*layer):
        forward, calls = contender("torch")(*layer), []

        def failing_once_it_is_timed(x, logits):
            if len(x) == 2 and (calls.append(1) or len(calls) > 1):
                raise failure("gone")
            return forward(x, logits)

        return failing_once_it_is_timed

    monkeypatch.setattr(bench_verb, "installed_rivals", lambda *_: {"rival": rival})
    found, _ = timed("--tokens", 1, 2, status=130 if failure is KeyboardInterrupt else 0)
    points = {(each["contender"], each["tokens"]) for each in found["results"] if each["timing"]}
    assert points == {("plugin", 1), ("rival", 1)} | ({("plugin", 2)} if failure is RuntimeError else set())


def test_bench_measures_offloading(timed, monkeypatch):
    monkeypatch.setattr(offload, "STEPS", 16)
    (row,) = timed("--resident", "50%")[0]["offload"]
    assert 0 < row["hit_rate"] < 1 and row["copy over DMA"] == row["copy_gb_s"] / row["dma_gb_s"]
