"""Layers that pass through vLLM's own selection, loading and processing on ROCm, with CPU tensors."""

import contextlib
import copy
import dataclasses
import functools
import os
import tempfile
import types
from unittest import mock

import torch
import torch.nn.functional as F
from vllm._aiter_ops import rocm_aiter_ops
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe import expert_map_manager
from vllm.model_executor.layers.fused_moe import layer as factory

from tests.quantised import FP8_LAYOUTS, to_fp8
from tests.real_vllm import config_for, inspecting_in_process, step
from tests.stand_ins import rocm
from tests.stand_ins.card import rounding_as_hardware
from vllm_moe_plugin.integrations.vllm import startup
from vllm_moe_plugin.integrations.vllm.loading.checkpoint import compare, watch, written
from vllm_moe_plugin.integrations.vllm.upstream import rival as upstream
from vllm_moe_plugin.integrations.vllm.upstream.describe import describe
from vllm_moe_plugin.ops.backends.prepared import BACKENDS
from vllm_moe_plugin.ops.backends.reference import run_reference
from vllm_moe_plugin.ops.backends.routers import BoundRouter
from vllm_moe_plugin.ops.backends.triton.cards import profile_from
from vllm_moe_plugin.ops.measure import contest
from vllm_moe_plugin.ops.measure.timing import Timing
from vllm_moe_plugin.runners import Host, Rocm

PLAIN = {"bf16": "bfloat16", "fp16": "float16"}


class Card(Rocm):
    """The card's formats and rounding, with the interpreter's few large tiles."""

    trial_sizes = Host.trial_sizes
    caches_weights = False

    def __init__(self, timed):
        profile = profile_from(torch.cuda.get_device_properties())
        super().__init__(
            dataclasses.replace(profile, family="interpreter", shared_bytes=1 << 40), torch.device("cpu")
        )
        self.can_time = lambda: timed


@contextlib.contextmanager
def without_the_card():
    """What building and trying a model needs of a card that is not there."""
    from vllm.model_executor.layers import activation
    from vllm.platforms import current_platform
    from vllm.v1.worker import workspace

    from vllm_moe_plugin.tools import weightless

    workspace.init_workspace_manager(torch.device("cpu"))
    with (
        mock.patch.dict(
            vars(torch.ops), _C=mock.MagicMock(per_token_group_fp8_quant=rocm.per_token_group_fp8_quant)
        ),
        mock.patch.dict(vars(current_platform), get_attn_backend_cls=weightless._attention_for),
        mock.patch.object(torch.cuda, "current_device", lambda: "cpu"),
        mock.patch.object(torch.accelerator, "current_device_index", lambda: "cpu"),
        mock.patch.object(torch.ops.vllm, "rocm_unquantized_gemm", torch.nn.functional.linear),
        mock.patch.object(activation.SiluAndMul, "forward", lambda module, x: module.forward_native(x)),
        mock.patch.object(startup, "platform_on", lambda *_: Card(timed=False)),
        mock.patch.object(upstream.Upstream, "run", side_effect=NotImplementedError),
        mock.patch("vllm.model_executor.layers.fused_moe.runner.shared_experts.aux_stream", lambda: None),
        inspecting_in_process(),
    ):
        yield


def use_aiter(on, fused=False):
    os.environ.update(
        VLLM_ROCM_USE_AITER=str(int(on)), VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=str(int(fused))
    )
    rocm_aiter_ops.refresh_env_variables()


def mlp(x, gate, up, down):
    return (F.silu(x.float() @ gate.T) * (x.float() @ up.T)) @ down.T


class Layer(torch.nn.Module):
    """`stored` has each expert's gate, up and down as the checkpoint means them."""

    def __init__(
        self, layout, experts=4, width=128, hidden=256, fused=0, parallel=None, engine=None, **options
    ):
        super().__init__()
        self.layout, self.hidden = layout, hidden
        self.config = config_for(dtype=PLAIN.get(layout, "bfloat16"), scheme=self._scheme(), **engine or {})
        self.config.device_config.device, self.config.device_config.device_type = torch.device("cpu"), "cpu"
        self.dtype, self.count = self.config.model_config.dtype, experts
        options.update(dict(n_shared_experts=fused, fuse_shared_experts=True) if fused else {})
        one_rank = factory.make_parallel_config
        with (
            set_current_vllm_config(self.config),
            torch.no_grad(),
            mock.patch.object(expert_map_manager, "init_aiter_topK_meta_data"),  # a buffer on the card
            mock.patch.object(
                factory,
                "make_parallel_config",
                lambda **given: dataclasses.replace(one_rank(**given), **parallel or {}),
            ),
        ):
            options.update(
                params_dtype=self.dtype,
                quant_config=self.config.quant_config,
                prefix="model.layers.0.mlp.experts",
            )
            self.experts = factory.FusedMoEFactory(experts, 2, hidden, width, **options)
            self.layer = self.experts.routed_experts
            torch.manual_seed(7)
            given = [each for each in options.values() if isinstance(each, torch.nn.Module)]
            files = [copy.deepcopy(module.state_dict()) for module in given]
            with written.first_load(self):
                for module, tensors in zip(given, files, strict=True):
                    module.load_state_dict(tensors)
                self.stored = [self._load(expert, width) for expert in range(experts + fused)]
            self.layer.quant_method.process_weights_after_loading(self.layer)
            compare.compare([self.layer])

    def _scheme(self):
        return FP8_LAYOUTS.get(self.layout, [None])[0]

    def _sizes(self, width):
        return ("w1", (width, self.hidden)), ("w3", (width, self.hidden)), ("w2", (self.hidden, width))

    def _give(self, expert, shard, name, tensor):
        part, full = dict(w1="gate", w3="up", w2="down")[shard], f"{'w2' if shard == 'w2' else 'w13'}_{name}"
        for _ in watch.named([(f"experts.{expert}.{part}_proj.{name}", tensor)]):
            parameter = getattr(self.layer, full)
            parameter.weight_loader(parameter, tensor, full, shard, expert)

    def _load(self, expert, width):
        give, matrices = functools.partial(self._give, expert), []
        for shard, size in self._sizes(width):
            values = (torch.randn(size) * size[1] ** -0.5).to(self.dtype)
            if self.layout in PLAIN:
                give(shard, "weight", values)
            else:
                _, scale_name, block = FP8_LAYOUTS[self.layout]
                if not any(block):
                    values[0, 0] = 0.5  # vLLM rounds gate and up again unless their scales are equal
                data, scale, values = to_fp8(values, *block)
                give(shard, "weight", data)
                give(shard, scale_name, scale if any(block) else scale.reshape(()))
                if self.layout.startswith("static"):
                    give(shard, "input_scale", torch.tensor(1 / 32))
            matrices.append(values.float())
        return matrices

    @property
    def kernel(self):
        method = self.layer.quant_method
        return (getattr(method, "fp8_backend", None) or method.unquantized_backend).name

    def adopted(self, ratio=None, required=False):
        """`ratio` gives our time over upstream's at a token count; with none, nothing can be timed."""
        self.timed = []

        def side_by_side(contenders, *_, **__):
            if not hasattr(self, "batch"):  # ours are timed among themselves first
                return [Timing(1, 0, 0)] * len(contenders)
            for first, *_ in contenders:
                self.timed.append(first)
            tokens = len(vars(self).pop("batch").x)
            return [Timing(ratio(tokens), 0, 0)] * (len(contenders) - 1) + [Timing(1, 0, 0)]

        def their_kernel(rival, batch):
            """vLLM's kernels need the card. This agrees with the plugin; tests compare with `expected`."""
            self.batch = batch
            record, source = describe(rival.runner, skips_padding=batch.x.shape[1] == self.hidden)
            choice = batch.choice
            if choice is None:
                router = BoundRouter(BACKENDS["reference"], record.routing, record.shared)
                choice = router(batch.logits, source.selection_bias())
            return run_reference(batch.x, source.experts(), *choice)

        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, VLLM_MOE_PLUGIN_CACHE=cache),
            mock.patch.object(startup, "platform_on", lambda *_: Card(timed=ratio is not None)),
            mock.patch.object(contest, "time_side_by_side", side_by_side),
            mock.patch.object(upstream.Upstream, "run", their_kernel),
            self.stepping(),
        ):
            startup.adopt(self, self.config, required)
        return self.experts._moe_plugin

    @contextlib.contextmanager
    def stepping(self):
        with step(self.config), rounding_as_hardware():
            yield

    def batch_of(self, tokens):
        return torch.randn(tokens, self.hidden).to(self.dtype), torch.randn(tokens, self.count)

    def expected(self, x, logits):
        shares, ids = logits[:, : self.count].softmax(1).topk(2)
        shares = torch.zeros(len(x), self.count).scatter(1, ids, shares / shares.sum(1, True))
        return sum(shares[:, [e]] * mlp(x, *self.stored[e]) for e in range(self.count))


class Checkpoint(Layer):
    """Of a producer. `spoil` changes a tensor in the file itself."""

    def __init__(self, scheme, pack, spoil=lambda name, tensor: tensor, experts=2, **options):
        self.given, self.pack, self.spoil = scheme, pack, spoil
        super().__init__("packed", experts=experts, **options)

    def _scheme(self):
        return self.given

    def _load(self, expert, width):
        matrices = []
        for shard, size in self._sizes(width):
            tensors, values = self.pack((torch.randn(size) * size[1] ** -0.5).bfloat16())
            for name, tensor in tensors.items():
                self._give(expert, shard, name, self.spoil(name, tensor))
            matrices.append(values.float())
        return matrices


@contextlib.contextmanager
def on_rank(rank, ranks, ep=False):
    """MoeWNA16's loader asks the process group for its device and its rank."""
    use_aiter(False)
    group = types.SimpleNamespace(device=torch.device("cpu"))
    names = dict(get_tp_group=lambda: group, get_tensor_model_parallel_rank=lambda: rank)
    with mock.patch.multiple("vllm.model_executor.layers.quantization.moe_wna16", create=True, **names):
        yield dict(use_ep=True, ep_size=ranks, ep_rank=rank) if ep else dict(tp_size=ranks, tp_rank=rank)
