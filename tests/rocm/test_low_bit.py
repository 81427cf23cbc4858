"""Low-bit checkpoints, loaded by vLLM's own loaders on its real ROCm platform."""

import os
from unittest import mock

import pytest
import torch
from vllm.config import set_current_vllm_config

from tests.producers import PRODUCERS, compressed, mxfp4
from tests.rocm.layers import Checkpoint, Layer, on_rank, use_aiter
from tests.samples import assert_close, sample
from vllm_moe_plugin.integrations.vllm.upstream.describe import experts_of
from vllm_moe_plugin.ops import Routing, route, run_experts
from vllm_moe_plugin.ops.backends.triton import launch, launches
from vllm_moe_plugin.ops.measure.compare import row_error
from vllm_moe_plugin.settings import PluginError
from vllm_moe_plugin.tools.bench import vllm_layer

mi300 = pytest.mark.xdist_group("gfx942")
radeon = pytest.mark.xdist_group("gfx1100")
# vLLM has no kernel for these, none without amd-quark, or one that drops up's global scale.
OWNED = ("CT W8A16", "CT MXFP4", "NVFP4", "store_dtype", "Quark MXFP4")


def error_of(producer, ranks=1, tokens=(1, 5), **options):
    """The shards' sum beside the library's values, and the last shard."""
    torch.manual_seed(1)
    batches, totals = [(torch.randn(n, 256).bfloat16(), torch.randn(n, 2)) for n in tokens], [0] * len(tokens)
    for rank in range(ranks):
        with on_rank(rank, ranks) as parallel:
            block = Checkpoint(*PRODUCERS[producer][1:], width=128 * ranks, parallel=parallel, **options)
        assert block.adopted().whole, block.experts._moe_plugin.plan.objection
        with block.stepping():
            totals = [
                total + block.experts(*batch).float() for total, batch in zip(totals, batches, strict=True)
            ]
    return max(
        row_error(total, block.expected(*batch)) for total, batch in zip(totals, batches, strict=True)
    ), block


@pytest.mark.parametrize("producer", PRODUCERS)
@pytest.mark.parametrize(
    ("target", "ranks"), [pytest.param("gfx1100", 1, marks=radeon), pytest.param("gfx942", 2, marks=mi300)]
)
def test_each_producer_equals_its_librarys_decoding(on_rocm, target, ranks, producer):
    on_rocm(target, equals_its_library, target, producer, ranks)


def equals_its_library(target, producer, ranks):
    error, block = error_of(producer, ranks)
    assert error < 0.02
    clipped = (target, producer) == ("gfx942", "ModelOpt FP8")  # vLLM would clip it
    assert getattr(block.layer.quant_method, "owned", False) == (
        clipped or any(each in producer for each in OWNED)
    )
    experts = block.experts._moe_plugin.kernels.source.experts()
    layout = "_rdna3" if (target, producer) == ("gfx1100", "CT W4A16") else ""
    assert experts.matrices[1].format.name == PRODUCERS[producer][0] + layout
    held = {each.untyped_storage().data_ptr() for each in block.layer.parameters()}
    assert {each.data.untyped_storage().data_ptr() for each in experts.matrices} <= held


def swapped(name, tensor):
    raw = tensor.view(torch.uint8) if name in ("qweight", "weight_packed", "weight") else None
    return tensor if raw is None else (raw << 4 | raw >> 4).view(tensor.dtype)


SPOILS = {
    "swapped nibbles": swapped,
    "no offset": lambda name, tensor: tensor + 0x11111111 if name == "qzeros" else tensor,
    "inverted": lambda name, tensor: (
        1 / tensor if name in ("weight_global_scale", "weight_scale_2") else tensor
    ),
}


@mi300
@pytest.mark.parametrize(
    ("producer", "spoil"),
    [
        *((name, "swapped nibbles") for name in ("AWQ", "CT MXFP4", "ModelOpt NVFP4")),
        ("GPTQ", "no offset"),
        *((name, "inverted") for name in ("CT NVFP4 weight-only", "ModelOpt NVFP4")),
    ],
)
def test_a_misread_layout_would_fail(on_rocm, producer, spoil):
    assert on_rocm("gfx942", spoilt, producer, spoil) > 0.2


def spoilt(producer, spoil):
    return error_of(producer, tokens=[1], spoil=SPOILS[spoil])[0]


@pytest.mark.parametrize(
    ("target", "kernel", "group", "format"),
    [
        pytest.param("gfx1100", "RDNA3", 32, "int4_group32_rdna3", marks=radeon),
        # vLLM takes this kernel only for groups of 128.
        pytest.param("gfx1151", "RDNA_HYBRID", 128, "int4_exllama", marks=pytest.mark.xdist_group("gfx1151")),
    ],
)
def test_radeons_own_int4_layouts_are_read_in_place_and_raced(on_rocm, target, kernel, group, format):
    on_rocm(target, raced_beside, kernel, group, format)


def raced_beside(kernel, group, format):
    for ratio in (0.5, 2):
        block = Checkpoint(*compressed("W4A16", "pack-quantized", group_size=group))
        assert block.layer.quant_method.wna16_backend.name == kernel
        layer = block.adopted(lambda tokens, ratio=ratio: ratio)
        assert all(span.upstream_us for span in layer.plan.spans) and layer.whole == (ratio < 1)
        if layer.whole:
            assert layer.kernels.record.shape.formats == format
            for batch in map(block.batch_of, (1, 5)):
                with block.stepping():
                    assert_close(block.experts(*batch), block.expected(*batch))


@radeon
def test_the_stand_ins_shuffle_is_vllms_order(on_rocm):
    on_rocm("gfx1100", shuffles_as_vllm)


def shuffles_as_vllm():
    from vllm import _custom_ops
    from vllm.model_executor.kernels.linear.mixed_precision.rdna_hybrid_w4a16 import pack_int4_exllama_shuffle

    codes = torch.randint(16, (4, 64), dtype=torch.uint8)
    words = (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int32).T.contiguous()
    _custom_ops.gptq_shuffle(words, 4)
    assert torch.equal(words.T, pack_int4_exllama_shuffle(codes))


@mi300
def test_expert_parallel_shards_add_up(on_rocm):
    on_rocm("gfx942", expert_parallel)


def expert_parallel():
    for producer in ("AWQ", "Quark int4", "CT NVFP4 weight-only"):
        x, logits, total = torch.randn(3, 256).bfloat16(), torch.randn(3, 2), 0
        for rank in range(2):
            with on_rank(rank, 2):
                block = Checkpoint(
                    *PRODUCERS[producer][1:], parallel=dict(use_ep=True, ep_size=2, ep_rank=rank)
                )
            assert block.adopted().whole
            with block.stepping():
                total += block.experts(x, logits)
        assert_close(total, block.expected(x, logits))


@mi300
def test_gpt_oss_and_deepseek_v4_are_read_inside_vllms_triton_layout(on_rocm):
    on_rocm("gfx942", inside_triton_kernels)


def inside_triton_kernels():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    use_aiter(False)

    class GptOss(Checkpoint):
        def _load(self, expert, width):
            matrices = []
            for prefix, size in (("w13", (2 * width, self.hidden)), ("w2", (self.hidden, width))):
                data, scale = mxfp4(torch.randn(size) * size[1] ** -0.5)[0].values()
                bias = torch.randn(size[0]).bfloat16() / 4
                for name, tensor in (("weight", data), ("weight_scale", scale), ("bias", bias)):
                    getattr(self.layer, f"{prefix}_{name}")[(expert, *map(slice, tensor.shape))] = tensor
                values = convert_moe_packed_tensors(
                    data.view(1, size[0], -1, 16), scale[None], dtype=torch.float32
                )
                matrices += [values[0], bias.float()]
            return matrices

        def expected(self, x, logits):
            def expert(up, up_bias, down, down_bias):
                projected = x.float() @ up + up_bias
                gate, linear = projected[:, ::2].clamp(max=7), projected[:, 1::2].clamp(-7, 7)
                return (gate * (1.702 * gate).sigmoid() * (linear + 1)) @ down + down_bias

            return sum(logits.softmax(1)[:, [e]] * expert(*self.stored[e]) for e in range(2))

    gpt_oss = GptOss(
        dict(quant_method="gpt_oss_mxfp4"), None, hidden=96, width=96, activation="swigluoai", has_bias=True
    )
    v4 = Checkpoint(
        dict(quant_method="mxfp4"), mxfp4, scoring_func="sqrtsoftplus", e_score_correction_bias=torch.zeros(2)
    )
    for block, kernel in ((gpt_oss, "TRITON"), (v4, "TRITON_UNFUSED")):
        assert block.layer.quant_method.mxfp4_backend.name == kernel and block.adopted().whole
        x = block.batch_of(3)[0]
        with block.stepping():
            assert_close(block.experts(x, torch.zeros(3, 2)), block.expected(x, torch.zeros(3, 2)))

    # vLLM has padded gpt-oss, and the kernels are given the checkpoint's bytes and no more.
    assert gpt_oss.layer.w2_weight.numel() > 2 * 96 * 48
    with gpt_oss.stepping(), launch.recorded() as launches:
        gpt_oss.experts(gpt_oss.batch_of(1)[0], torch.zeros(1, 2))
    matrices = [each.gemm.stage.matrix for each in launches if each.gemm]
    read = sum(matrix.data.nbytes + matrix.sides[0].data.nbytes for matrix in matrices)
    assert read == 2 * 3 * 96 * 96 * 17 // 32 and len(launches) == 3


@mi300
@pytest.mark.parametrize("scheme", ["fp8_per_tensor", "fp8_per_channel", "fp8_per_block"])
def test_online_fp8(on_rocm, scheme):
    on_rocm("gfx942", online, scheme)


def online(scheme):
    class Online(Layer):
        def _load(self, expert, width):
            if expert == 0:  # it allocates as it loads
                for name, size in (("w13_weight", (2, 256, 256)), ("w2_weight", (2, 256, 128))):
                    setattr(self.layer, name, torch.nn.Parameter((torch.randn(size) / 16).bfloat16(), False))
                self.before = self.layer.w13_weight.float(), self.layer.w2_weight.float()

    use_aiter(False)
    block = Online(
        "bf16", experts=2, engine=dict(quantization=scheme), activation="swigluoai", swiglu_limit=7.0
    )
    assert block.adopted().whole and block.layer.w2_weight.dtype == torch.float8_e4m3fnuz
    x, logits = block.batch_of(33)
    projected = torch.einsum("th,enh->ten", x.float(), block.before[0])
    gate, up = projected[..., ::2].clamp(max=7), projected[..., 1::2].clamp(-7, 7)
    middle = gate * (1.702 * gate).sigmoid() * (up + 1)
    with block.stepping():
        out = block.experts(x, logits)
    assert_close(
        out, torch.einsum("te,tei,ehi->th", logits.softmax(1), middle, block.before[1]), fp8_activations=True
    )


@mi300
def test_an_owned_layer_has_no_upstream(on_rocm):
    on_rocm("gfx942", no_upstream)


def no_upstream():
    use_aiter(False)
    producer = PRODUCERS["CT NVFP4 weight-only"][1:]
    with pytest.raises(NotImplementedError, match=r"(?i)backend"):
        Checkpoint(*producer, engine=dict(enable_lora=True, fully_sharded_loras=True))
    assert Checkpoint(*producer).adopted(ratio=lambda tokens: 9).whole
    right = launches.BoundExperts.__call__
    with mock.patch.object(launches.BoundExperts, "__call__", lambda *args, **rest: 0 * right(*args, **rest)):
        assert Checkpoint(*producer).adopted().plan.backend == "torch"
        with (
            mock.patch.dict(os.environ, VLLM_MOE_PLUGIN_BACKEND="triton"),
            pytest.raises(PluginError, match="experts are wrong"),
        ):
            Checkpoint(*producer).adopted()


@mi300
@pytest.mark.parametrize("format", ["int4", "int8", "nvfp4"])
def test_the_benchmarks_vllm_layer_holds_the_same_weights(on_rocm, format):
    on_rocm("gfx942", same_weights, format)


def same_weights(format):
    use_aiter(False)
    block, (x, experts, *_) = Layer("bf16"), sample(3, 4, format=format)
    with (
        mock.patch.object(vllm_layer, "_one_rank"),
        mock.patch.object(vllm_layer, "VllmConfig", lambda: block.config),
    ):
        block.config.compilation_config.static_forward_context.clear()
        runner, config = vllm_layer.build(experts, Routing(2), None, x.dtype)
    choice = route(torch.randn(3, 4), Routing(2))
    with set_current_vllm_config(config):
        assert_close(
            run_experts(x, experts_of(runner.routed_experts), *choice), run_experts(x, experts, *choice)
        )
