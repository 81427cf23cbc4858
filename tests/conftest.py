"""The suite runs on the CPU, with Triton interpreted. What needs a GPU is in ci/gpu.py."""

import os

from vllm_moe_plugin.settings import HOST_ENVIRONMENT

# Before anything imports Triton or vLLM.
os.environ.update(
    HOST_ENVIRONMENT,
    VLLM_MOE_PLUGIN_HOST="1",
    VLLM_MOE_PLUGIN_BACKEND="auto",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
)

import gc
import json
import logging
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from tests import explaining
from tests.stand_ins import rocm
from vllm_moe_plugin.ops.backends.triton import tuning
from vllm_moe_plugin.ops.measure import samples
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.tools import child, main


@pytest.fixture(autouse=True)
def environment():
    """The commands set variables for their own process, which here runs other tests next."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MOE_PLUGIN_CACHE", str(tmp_path / "cache"))
    tuning.forget()
    torch.manual_seed(0)
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def quick_collections():
    """vLLM collects garbage twice in a load, and would walk every module that has been imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def log():
    """The plugin's log lines. A filter, because vLLM drops handlers when it sets up logging."""
    lines, logger = [], logging.getLogger("vllm.moe_plugin")
    logger.setLevel(logging.INFO)
    logger.addFilter(keep := lambda record: lines.append(record.getMessage()))
    yield lines
    logger.removeFilter(keep)


@pytest.fixture
def gaudi(monkeypatch):
    """The real chip if there is one, else the stand-in."""
    from tests.stand_ins import habana

    torch._dynamo.reset()
    return habana.connect(monkeypatch)


@pytest.fixture
def unpatched(monkeypatch):
    from vllm import EngineArgs
    from vllm.plugins import load_general_plugins

    from tests.stand_ins import vllm_gaudi
    from vllm_moe_plugin import patches

    monkeypatch.setitem(sys.modules, vllm_gaudi.RUNNER_MODULE, vllm_gaudi)
    load_general_plugins()
    # vllm-gguf-plugin wraps this too, before or after us, as the file system lists the two.
    monkeypatch.setattr(EngineArgs, "create_model_config", EngineArgs.create_model_config)
    patches.undo(patches.GROUPS)
    yield
    patches.undo(patches.GROUPS)
    patches.apply(group for group in patches.GROUPS if group != "gaudi")


@pytest.fixture(scope="session")
def on_rocm():
    """Calls a function in a process that has the target's platform. Only the latest process is kept.

    Any words after the target's name ask for a process apart from those of other words.
    """
    pools = {}

    def call(target, function, *arguments):
        if target not in pools:
            while pools:
                pools.popitem()[1].shutdown()
            spawn = multiprocessing.get_context("spawn")
            pools[target] = ProcessPoolExecutor(1, spawn, rocm.install, (target.split()[0],))
        return pools[target].submit(function, *arguments).result()

    yield call
    for pool in pools.values():
        pool.shutdown()


def pytest_sessionfinish():
    explaining.close()


@pytest.fixture
def cli(capsys, monkeypatch):
    monkeypatch.setattr(child, "started", explaining.reused)
    monkeypatch.setitem(samples.MODELS, "tiny", (Shape(8, 64, 32, 2), samples.Routing(2)))

    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        out, err = capsys.readouterr()
        if status == 2:
            (line,) = err.strip().splitlines()
            return line
        return json.loads(out) if "--json" in arguments else out

    return run
