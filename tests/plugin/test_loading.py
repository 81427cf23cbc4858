"""What surrounds adoption: other models of the same server, vLLM's caches, and its memory options."""

import contextlib
import copy
import types
from unittest import mock

import pytest
import torch
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.v1.worker.gpu_worker import Worker

from tests.real_vllm import Block, config_for, on_plugin
from tests.samples import by_phase
from vllm_moe_plugin import patches
from vllm_moe_plugin.integrations.vllm.host.worker import HostWorker
from vllm_moe_plugin.ops.measure import contest, timing
from vllm_moe_plugin.ops.measure.timing import Timing
from vllm_moe_plugin.plan import guard
from vllm_moe_plugin.runners import Host
from vllm_moe_plugin.settings import PluginError

pytestmark = pytest.mark.seam


def test_a_language_models_own_config_is_marked_with_the_plan(monkeypatch):
    hashes = []
    for verdict in (by_phase("torch"), by_phase(None, "slower")):
        monkeypatch.setattr(guard.Guard, "judge", lambda *_, verdict=verdict: verdict)
        block = Block(config := config_for())
        block.gate.vllm_config = inner = config.with_hf_config(config.model_config.hf_config)
        block.adopted()
        hashes.append(aot_compile_hash_factors(inner))
    assert hashes[0] != hashes[1]


class DenseLoader(BaseModelLoader):
    download_model = load_weights = None

    def load_model(self, vllm_config, model_config):
        return torch.nn.Linear(2, 2)


@pytest.mark.parametrize("role", ["draft", "target", "its own draft"])
def test_the_flag_asks_only_that_the_target_has_moe_layers(config, role):
    own, other = config.model_config, copy.copy(config.model_config)
    config.additional_config = {"plugins": ["moe"]}
    config.speculative_config = types.SimpleNamespace(
        draft_model_config=other if role == "target" else own,
        target_model_config=other if role == "draft" else own,
    )
    with set_current_vllm_config(config):
        if role == "draft":
            assert DenseLoader(config.load_config).load_model(config, own).in_features == 2
        else:
            with pytest.raises(PluginError, match="none of vLLM's MoE layers"):
                DenseLoader(config.load_config).load_model(config, own)


def test_weights_that_only_seem_to_be_on_the_card_are_left(config, log):
    block = Block(config)
    block.layer.w13_weight._vllm_is_uva_offloaded = True
    assert on_plugin(block.adopted()) == [False] and "offloaded to the CPU" in log[1]


@pytest.mark.parametrize("option", ["enable_sleep_mode", "enable_cumem_allocator"])
@pytest.mark.parametrize("in_a_worker", [True, False])
def test_the_race_waits_until_the_memory_pool_has_closed(config, option, in_a_worker, monkeypatch, log):
    events = []

    class Loader(DenseLoader):
        def load_model(self, vllm_config, model_config):
            return Block(config)

    @contextlib.contextmanager
    def memory_pool(tag):
        events.append("open")
        yield
        events.append("closed")

    def timed(runs, *_, **__):
        events.append("timed")
        return [Timing(1, 0, 0)] * len(runs)

    def load(weights_allocation_context=contextlib.nullcontext(), **_):  # noqa: B008
        with weights_allocation_context:  # older releases enter it themselves
            Loader(config.load_config).load_model(config, config.model_config)

    setattr(config.model_config, option, True)
    monkeypatch.setattr(Host, "can_time", lambda _: True)
    monkeypatch.setattr(contest, "time_side_by_side", timed)
    if in_a_worker:
        worker = HostWorker(config, 0, 0, "")
        worker.model_runner = mock.Mock(load_model=load, intermediate_tensors=None)
        worker._maybe_get_memory_pool_context = memory_pool
        Worker.load_model(worker)
    else:
        load()
    assert any("1/1 layers on cpu" in line for line in log)
    assert list(dict.fromkeys(events)) == (["open", "closed", "timed"] if in_a_worker else [])


def test_a_failed_capture_restores_the_stream(monkeypatch):
    current = ["serving"]
    graph = mock.MagicMock()
    graph().__enter__.side_effect = lambda: current.append("capturing")
    graph().__exit__.side_effect = RuntimeError("capture_end")  # torch's then skips leaving the stream
    streams = dict(current_stream=lambda: current[-1], set_stream=current.append)
    streams |= dict.fromkeys(("get_sync_debug_mode", "set_sync_debug_mode"), mock.Mock())
    with mock.patch.multiple(torch.cuda, graph=graph, CUDAGraph=mock.Mock, synchronize=mock.Mock, **streams):  # noqa: SIM117
        with pytest.raises(RuntimeError, match="capture_end"):
            timing.capture([lambda: None], torch.device("cuda"))
    assert current[-2:] == ["capturing", "serving"]


def test_a_build_without_tags_is_judged_by_its_seams(unpatched, monkeypatch):
    monkeypatch.setattr(patches.metadata, "version", lambda _: "0.1.dev1+gabcdef0.rocm700")
    assert patches.apply(["layers"]) is None and all(each.applied for each in patches.GROUPS["layers"])


def test_cpu_mode_samples_by_the_probabilities_and_repeats_for_a_seed():
    from vllm_moe_plugin.integrations.vllm.host.sampling import gumbel_sample

    logits, requests = torch.tensor([0.6, 0.3, 0.1]).log().expand(4000, 3), torch.arange(4000) % 2
    given = logits, requests, torch.tensor([0.0, 1.0]), torch.tensor([5, -7]), torch.arange(4000)
    tokens = gumbel_sample(*given)
    assert not tokens[::2].any() and torch.equal(tokens, gumbel_sample(*given))
    torch.testing.assert_close(tokens[1::2].bincount() / 2000, logits[0].exp(), atol=0.035, rtol=0)
