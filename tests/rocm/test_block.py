"""Whole blocks on vLLM's ROCm platform: launches, counted from outside, and quantised shared experts."""

import contextlib
import tempfile
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.interpreter import InterpretedFunction

from tests.families import QWEN3_5, build
from tests.producers import PRODUCERS
from tests.quantised import FP8_LAYOUTS, to_fp8
from tests.real_vllm import config_for, runners_of, step
from tests.rocm.layers import use_aiter, without_the_card

mi300 = pytest.mark.xdist_group("gfx942")
# For one token, and for 16: the plugin's launches, and the least that vLLM takes.
LAUNCHES = {
    "qwen3_5_moe_text": ((3, 4), 15),
    "deepseek_v3": ((3, 4), 13),
    "glm4_moe": ((3, 4), 14),
    "gpt_oss": ((3, 4), 8),
}
ALLOCATIONS = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view")


class Launches(TorchDispatchMode):
    """Lists each Triton launch, and each of torch's operations that is neither a view nor an allocation."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if operation.namespace == "vllm":  # an op that only wraps Python
            with self:
                return operation.redispatch(
                    torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs or {}
                )
        if not operation.is_view and name not in ALLOCATIONS:
            self.names.append(name)
        return operation(*args, **kwargs or {})

    def one(self, name, function=lambda *_, **__: None):
        """A stand-in that counts as a single launch, whatever `function` does."""

        def counted(*args, **kwargs):
            self.names.append(name)
            with _disable_current_modes():
                return function(*args, **kwargs)

        return counted


@contextlib.contextmanager
def counting():
    """Nothing is computed. vLLM's compiled kernels count one each, as does a function that it compiles."""
    from vllm.model_executor.layers import activation
    from vllm.model_executor.layers.fused_moe.router import grouped_topk_router

    launches = Launches()

    class Library:
        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            return launches.one(name)

    def triton_launch(kernel, *_, **__):
        launches.names.append(kernel.fn.__name__)

    def choice(hidden_states, gating_output, topk, **_):
        return torch.ones(len(gating_output), topk), torch.zeros(len(gating_output), topk, dtype=torch.int32)

    def silu_and_mul(module, x):
        return x[..., : x.shape[-1] // 2]

    with (
        mock.patch.dict(vars(torch.ops), _C=Library(), _moe_C=Library()),
        mock.patch.object(InterpretedFunction, "run", triton_launch),
        mock.patch.object(grouped_topk_router, "grouped_topk", launches.one("grouped_topk", choice)),
        mock.patch.object(
            activation.SiluAndMul, "forward", lambda *given: launches.one("silu", silu_and_mul)(*given)
        ),
        launches,
    ):
        yield launches.names


@mi300
@pytest.mark.parametrize("family", LAUNCHES)
def test_a_block_takes_three_launches_where_vllm_takes_many(on_rocm, family):
    ours, vllms = on_rocm("gfx942", launches_of, family)
    assert tuple(map(len, ours)) == LAUNCHES[family][0]
    assert len(vllms[0]) == LAUNCHES[family][1] <= len(vllms[1])


def launches_of(family):
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    from vllm_moe_plugin.integrations.vllm.startup import adopt

    use_aiter(False)
    with tempfile.TemporaryDirectory() as folder, without_the_card():
        theirs = build(family, **QWEN3_5 if "qwen3_5" in family else {})
        theirs.save_pretrained(folder)
        config = config_for(folder, dtype="bfloat16", load_format="dummy")
        config.device_config.device, config.device_config.device_type = torch.device("cpu"), "cpu"
        with step(config), set_default_torch_dtype(torch.bfloat16):
            model = initialize_model(config)
            runner = runners_of(model)[0]
            block = next(each for each in model.modules() if runner in each.children())
            for parameter in block.parameters():
                parameter.normal_(std=0.1)
            runner.routed_experts.quant_method.process_weights_after_loading(runner.routed_experts)

        def counted():
            found = []
            for x in (torch.randn(tokens, 64).bfloat16() for tokens in (1, 16)):
                with step(config), counting() as names:
                    block(x)
                found.append(names)
            return found

        vllms = counted()
        with step(config), mock.patch.dict("os.environ", VLLM_MOE_PLUGIN_CACHE=folder):
            adopt(torch.nn.ModuleList([block]), config)
        return counted(), vllms


@pytest.mark.parametrize(
    ("target", "layout", "format"),
    [
        *(pytest.param("gfx942", name, None, marks=mi300) for name in FP8_LAYOUTS),
        pytest.param("gfx1100", "CT W4A16", "int4_group32_rdna3", marks=pytest.mark.xdist_group("gfx1100")),
        pytest.param("gfx1151", "CT W4A16", "int4_group32_exllama", marks=pytest.mark.xdist_group("gfx1151")),
    ],
)
def test_a_quantised_shared_expert_is_read_in_place(on_rocm, target, layout, format):
    on_rocm(target, reads_the_checkpoint, layout, format)


def reads_the_checkpoint(layout, format):
    """vLLM's own layer loads and prepares the tensors. What we read in it is what the checkpoint meant."""
    from vllm.model_executor.layers.linear import RowParallelLinear
    from vllm.utils.torch_utils import set_default_torch_dtype

    from vllm_moe_plugin.integrations.vllm.upstream.linear import matrix_of
    from vllm_moe_plugin.ops.measure.compare import row_error

    use_aiter(False)
    values = (torch.randn(256, 384) / 16).bfloat16()
    if format:
        _, scheme, pack = PRODUCERS[layout]
        tensors, values = pack(values)
    else:
        scheme, scale_name, block = FP8_LAYOUTS[layout]
        data, scale, values = to_fp8(values, *block)
        tensors = {"weight": data, scale_name: scale if any(block) else scale.reshape(())}
        tensors |= {"input_scale": torch.tensor(1 / 32)} if layout.startswith("static") else {}
    config = config_for(dtype="bfloat16", scheme=scheme)
    radeons = mock.patch.dict(vars(torch.ops), _rocm_C=mock.MagicMock())  # vLLM looks for its kernels there
    with step(config), set_default_torch_dtype(torch.bfloat16), without_the_card(), radeons:
        name = "model.layers.0.mlp.shared_expert.down_proj"
        linear = RowParallelLinear(384, 256, bias=False, quant_config=config.quant_config, prefix=name)
        for name, tensor in tensors.items():
            parameter = getattr(linear, name)
            parameter.weight_loader(parameter, tensor)
        linear.quant_method.process_weights_after_loading(linear)
    matrix = matrix_of(linear)
    assert matrix.format.name == format or (format is None and matrix.format.is_fp8), matrix.format.name
    assert row_error(matrix.decode(0, torch.float32), values.float()) < 0.01
    held = {each.untyped_storage().data_ptr() for each in linear.parameters()}
    assert {each.untyped_storage().data_ptr() for each in matrix.tensors.values()} <= held
