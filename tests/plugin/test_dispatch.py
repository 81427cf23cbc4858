"""Our experts between vLLM's dispatch and its combine: real layers on real ranks, beside transformers'."""

import contextlib
import inspect
from dataclasses import replace
from unittest import mock

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_ep_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import init_workspace_manager

from tests import eplb
from tests.benchmarks import scale_out
from tests.families import build
from tests.producers import PRODUCERS, save_packed
from tests.ranks import on_ranks
from tests.real_vllm import load, runners_of
from vllm_moe_plugin.integrations.vllm.serving import fast_path
from vllm_moe_plugin.ops.backends.base import ANY_COUNT
from vllm_moe_plugin.ops.backends.plan import Plan, Span
from vllm_moe_plugin.ops.measure.compare import TOLERANCES, row_error
from vllm_moe_plugin.plan.guard import Guard
from vllm_moe_plugin.plan.layer import PreparedLayer

pytestmark = pytest.mark.xdist_group("ranks")
ONE_LAYER = dict(num_hidden_layers=1, moe_intermediate_size=64)


def saved(folder, family, producer=None):
    """With a twin that transformers runs."""
    model = build(family, **ONE_LAYER)
    if producer:
        model = save_packed(model.bfloat16(), folder, *PRODUCERS[producer][1:]).float()
    else:
        model.save_pretrained(folder)
    torch.save(block_of(model), folder / "twin")
    return folder, "bfloat16" if producer else "float32"


def block_of(model):
    layer = model.model.layers[0]
    return layer.mlp if hasattr(layer, "mlp") else layer.feed_forward


class Served:
    def __init__(self, folder, dtype, **options):
        self.twin = torch.load(f"{folder}/twin", weights_only=False)
        self.model, self.config = load(folder, dtype=dtype, data_parallel_size=2, **options)
        init_workspace_manager(torch.device("cpu"))
        self.engine, (self.runner,) = self.config.parallel_config.data_parallel_rank, runners_of(self.model)
        assert self.runner._moe_plugin.kernels, self.runner._moe_plugin.plan

    def check(self, counts=(3, 5)):
        """Gives this rank's result, and the rows of each call that reached our experts."""
        torch.manual_seed(sum(counts))
        x = torch.randn(sum(counts), 64).to(self.config.model_config.dtype).split(counts)[self.engine]
        step = set_forward_context(None, self.config, len(x), torch.tensor(counts, dtype=torch.int32))
        spy = mock.patch.object(
            PreparedLayer, "run_experts", autospec=True, side_effect=PreparedLayer.run_experts
        )
        with set_current_vllm_config(self.config), step, torch.no_grad(), spy as ours:
            out = block_of(self.model)(x.clone())
        assert out.shape == x.shape
        if len(x):
            expected = self.twin(x[None].float())
            expected = expected[0] if isinstance(expected, tuple) else expected
            assert (error := row_error(out, expected.view(x.shape))) < TOLERANCES[x.dtype], error
        return out, [len(call.args[1]) for call in ours.call_args_list]


def every_trap(checkpoints, expert_parallel):
    for checkpoint in checkpoints:
        served = Served(*checkpoint, enable_expert_parallel=expert_parallel)
        assert served.check((3, 5))[1] == [8]
        assert served.check((0, 4))[1] == [4]

    def kept_by_one_rank(guard, *arguments):
        verdict = judge(guard, *arguments)
        lost = Span(ANY_COUNT, reason="slower", by_choice=True)
        return Plan((replace(verdict.spans[0], last=6), lost)) if torch.distributed.get_rank() else verdict

    judge = Guard.judge
    with mock.patch.object(Guard, "judge", kept_by_one_rank):
        for checkpoint in checkpoints[:2]:
            served = Served(*checkpoint, enable_expert_parallel=expert_parallel)
            with mock.patch.object(
                fast_path, "run_vllms_experts", wraps=fast_path.run_vllms_experts
            ) as theirs:
                assert served.check((2, 4))[1] == [6] and not theirs.called
                assert served.check((2, 5))[1] == [] and theirs.call_count == 1


@pytest.mark.parametrize("expert_parallel", [True, False])
def test_weights_on_the_input_shared_experts_uneven_ranks_and_a_range_left(expert_parallel, tmp_path):
    checkpoints = [saved(tmp_path / family, family) for family in ("llama4_text", "deepseek_v3")]
    checkpoints.append(saved(tmp_path / "owned", "qwen3_moe", "CT NVFP4 weight-only"))
    on_ranks(2, every_trap, checkpoints, expert_parallel)


def four_ranks(checkpoints, expert_parallel):
    for checkpoint in checkpoints:
        served = Served(*checkpoint, tensor_parallel_size=2, enable_expert_parallel=expert_parallel)
        assert served.runner.moe_config.is_sequence_parallel == expert_parallel
        assert served.check((4, 6))[1] == [10]
        assert len(served.check((1, 3))[1]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("expert_parallel", [False, True])
def test_dp_with_tp(expert_parallel, tmp_path, monkeypatch):
    """With EP, vLLM also splits the sequence."""
    monkeypatch.setenv("VLLM_MOE_PLUGIN_BACKEND", "triton")
    checkpoints = saved(tmp_path / "a", "deepseek_v3"), saved(tmp_path / "b", "deepseek_v3", "CT MXFP4")
    on_ranks(4, four_ranks, checkpoints, expert_parallel)


@contextlib.contextmanager
def eplb_as_on_a_gpu():
    """Off a GPU, vLLM refuses EPLB and leaves the ids unmapped. Its own kernel runs in the interpreter."""
    on_a_gpu = vars(base_router).copy()
    with mock.patch.object(current_platform, "is_cuda_alike", lambda: True):
        exec(compile(inspect.getsource(base_router), base_router.__file__, "exec"), on_a_gpu)
    name = "eplb_map_to_physical_and_record"
    with (
        mock.patch.object(base_router, name, on_a_gpu[name]),
        mock.patch.object(type(current_platform), "supports_eplb", lambda *_: True),
    ):
        yield


def rearranged(checkpoints):
    old, new = torch.arange(10) % 8, torch.tensor([7, 5, 6, 3, 2, 0, 7, 4, 1, 3])
    options = dict(enable_expert_parallel=True, enable_eplb=True)
    options["eplb_config"] = dict(num_redundant_experts=2, communicator="torch_gloo", use_async=False)
    for checkpoint in checkpoints:
        with eplb_as_on_a_gpu():
            served = Served(*checkpoint, **options)
            eplb.place(served.runner, old, 8)
            served.check((9, 7))
            eplb.move(served.runner, old, new, get_ep_group())
            with pytest.raises(AssertionError):
                served.check((9, 7))
            load = eplb.place(served.runner, new, 8)
            assert served.check((9, 7))[1] == [16] and load.sum() == 2 * (9, 7)[served.engine]


@pytest.mark.parametrize(
    "producers",
    [
        (None, "CT MXFP4"),
        pytest.param(("CT W4A16", "ModelOpt NVFP4 weight-only", "CT W8A16"), marks=pytest.mark.slow),
    ],
)
def test_outputs_are_unchanged_by_a_rearrangement(producers, tmp_path):
    on_ranks(2, rearranged, [saved(tmp_path / str(each), "deepseek_v3", each) for each in producers])


@pytest.mark.parametrize(("ranks", "rows"), [(8, 8), (8, 512), (32, 32), (32, 512)])
def test_no_more_launches_or_scratch_than_vllm_and_only_a_ranks_own_rows(ranks, rows):
    shape = scale_out.shape_at(ranks)
    ours, theirs = scale_out.ours(shape, rows), scale_out.vllms(shape, rows)
    assert ours.launches <= theirs.launches and ours.scratch <= theirs.scratch
    tiles, needed = scale_out.row_tiles(shape, rows)
    assert tiles == needed > 0
