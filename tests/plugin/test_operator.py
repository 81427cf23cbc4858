"""Is it acting now, and what did it gain?"""

import asyncio
import json
import subprocess
import sys
import weakref
from types import SimpleNamespace

import prometheus_client
import pytest
import torch

import vllm_moe_plugin
from tests.samples import contender
from vllm_moe_plugin.integrations.vllm import metrics, report, state
from vllm_moe_plugin.ops.backends.base import ANY_COUNT, KernelConfig
from vllm_moe_plugin.ops.backends.plan import Plan, Span
from vllm_moe_plugin.ops.measure import offload, timing
from vllm_moe_plugin.tools import main
from vllm_moe_plugin.tools.bench import command as bench_verb
from vllm_moe_plugin.tools.bench import harness


def test_the_version():
    said = subprocess.check_output([sys.executable, "-m", "vllm_moe_plugin", "--version"], text=True)
    assert said == f"vllm-moe {vllm_moe_plugin.__version__}\n" == "vllm-moe 0.4.0\n"


def test_the_guards_findings_as_metrics():
    won = Span(4, (KernelConfig("triton"),), our_us=(10.0, 12.0), upstream_us=20.0)
    lost = Span(ANY_COUNT, reason='too "slow"\n', by_choice=True, our_us=(30.0,), upstream_us=20.0)
    model = torch.nn.Module()
    state.attach(model).report = report.Report(
        [Plan((won, lost))] * 2 + [Plan.left("LoRA is on")], "triton", "gfx942", 1
    )
    parallel = SimpleNamespace(data_parallel_index=1)
    model.moe_plugin.layers = [SimpleNamespace(not_compared=reason) for reason in ("", "unseen", "unseen")]
    worker = SimpleNamespace(rank=3, parallel_config=parallel, get_model=lambda: model)
    metrics.instruments().show("m", state.worker_report(worker), None)

    def value(name, **labels):
        return prometheus_client.REGISTRY.get_sample_value(
            f"vllm_moe_{name}", dict(model_name="m", engine="1", rank="3", **labels)
        )

    assert [value("layers", backend=name) for name in ("triton", "vllm")] == [2, 1]
    assert [value("guard_time_ratio", tokens=each) for each in ("1-4", "5+")] == [0.5, 1.5]
    assert value("upstream_layers", tokens="5+", reason=lost.reason) == 2
    assert value("not_compared_layers", reason="unseen") == 2 and value("check_seconds") == 1
    assert value("plugin_info", version=vllm_moe_plugin.__version__) == 1
    assert value("upstream_layers", tokens="1+", reason="LoRA is on") == 1


def test_scrapes_share_one_request_and_hold_no_engine(monkeypatch):
    class Engine:
        core_engines, errored, asked = (0,), False, 0
        engine_core = property(lambda self: self)

        async def _call_utility_async(self, *call, engine):
            self.asked += 1
            await busy.wait()
            return []

    async def scraped():
        engine = Engine()
        engine.statistics = metrics.EngineMetrics(engine)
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


@pytest.fixture
def timed(cli, monkeypatch, capsys):
    monkeypatch.setattr(timing, "COLD_BYTES", 100_000)
    monkeypatch.setattr(harness, "SAMPLES", 1)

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

        def failing_once_it_is_timed(batch):
            if len(batch.x) == 2 and (calls.append(1) or len(calls) > 1):
                raise failure("gone")
            return forward(batch)

        return failing_once_it_is_timed

    monkeypatch.setattr(bench_verb, "installed_rivals", lambda *_: {"rival": rival})
    found, _ = timed("--tokens", 1, 2, status=130 if failure is KeyboardInterrupt else 0)
    points = {(each["contender"], each["tokens"]) for each in found["results"] if each["timing"]}
    assert points == {("plugin", 1), ("rival", 1)} | ({("plugin", 2)} if failure is RuntimeError else set())


def test_bench_measures_offloading(timed, monkeypatch):
    monkeypatch.setattr(offload, "STEPS", 16)
    (row,) = timed("--resident", "50%")[0]["offload"]
    assert 0 < row["hit_rate"] < 1 and row["copy over DMA"] == row["copy_gb_s"] / row["dma_gb_s"]
