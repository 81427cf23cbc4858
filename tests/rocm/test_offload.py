"""Offloading on vLLM's real ROCm platform, which would otherwise pad, shuffle or convert the tables."""

import contextlib
import os
from unittest import mock

import pytest

from tests.producers import PRODUCERS
from tests.real_vllm import config_for
from tests.rocm.layers import Checkpoint, Layer, on_rank, use_aiter
from tests.samples import assert_close
from vllm_moe_plugin.integrations.vllm import state
from vllm_moe_plugin.integrations.vllm.loading import offload
from vllm_moe_plugin.settings import PluginError

pytestmark = pytest.mark.xdist_group("gfx942")


@contextlib.contextmanager
def loading():
    config = config_for()
    config.device_config.device_type = "cpu"
    with (
        mock.patch.dict(os.environ, VLLM_MOE_PLUGIN_RESIDENT="auto"),
        mock.patch.object(offload, "loading", offload.Loading(config)),
    ):
        yield offload.loading


@pytest.mark.parametrize("kind", ["bf16", "block", "AWQ", "store_dtype"])
def test_the_tables_stay_where_they_were_loaded(on_rocm, kind):
    on_rocm("gfx942", stays_in_host_memory, kind)


def stays_in_host_memory(kind):
    homes = []

    class Offloaded(Checkpoint if kind in PRODUCERS else Layer):
        def _load(self, expert, width):
            if expert == 0:
                with mock.patch.dict(os.environ, VLLM_MOE_PLUGIN_RESIDENT="0.99"):
                    own.make_room(self)
                homes.extend(each.data_ptr() for each in own.tables[self.layer])
            return super()._load(expert, width)

    with on_rank(0, 1), loading() as own:
        use_aiter(True)
        block = Offloaded(*PRODUCERS[kind][1:]) if kind in PRODUCERS else Offloaded(kind)
        pool = state.attach(block, own.make_pool(block)).pool
    layer = block.adopted()
    assert layer.whole and all(
        each.data.data_ptr() in homes for each in layer.kernels.source.experts().matrices
    )
    for tokens in (1, 70):
        x, logits = block.batch_of(tokens)
        with block.stepping():
            assert_close(block.experts(x, logits), block.expected(x, logits))
    assert pool.counts().hits > 0


def test_online_quantisation_is_refused(on_rocm):
    on_rocm("gfx942", refuses_online)


def refuses_online():
    use_aiter(False)
    with loading(), pytest.raises(PluginError, match="would be quantised as they load; use a checkpoint"):
        Layer("bf16", engine=dict(quantization="fp8_per_channel"))
