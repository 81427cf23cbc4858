"""Changes that last for one call. The loading code imports these."""

import functools
import pkgutil

from .record import Group, Patch

LAYERS = "vllm.model_executor.layers"
QUANTISATION = f"{LAYERS}.quantization"
COMPRESSED = "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_"
METHOD_MODULES = tuple(
    f"{QUANTISATION}.{name}"
    for name in (
        *("fp8", "moe_wna16", "mxfp4", "modelopt", "quark.quark_moe"),
        *(COMPRESSED + name for name in ("wna16", "w4a4_nvfp4", "w8a8_int8", "w8a8_fp8")),
    )
)
# For each selector: its module, and a kernel under which a method's constructor refuses and pads nothing.
PLAIN_KERNELS = {
    "select_wna16_moe_backend": ("int_wna16", "WNA16MoEBackend.MARLIN"),
    "select_mxfp4_moe_backend": ("mxfp4", "Mxfp4MoeBackend.EMULATION"),
    "select_deepseek_v4_mxfp4_moe_backend": ("mxfp4", "Mxfp4MoeBackend.EMULATION"),
    "select_nvfp4_moe_backend": ("nvfp4", "NvFp4MoeBackend.EMULATION"),
    "select_int8_moe_backend": ("int8", "Int8MoeBackend.TRITON"),
    "select_fp8_moe_backend": ("fp8", "Fp8MoeBackend.TRITON"),
}
OWN_KERNEL = "vLLM lets a plugin supply a method's kernel"


class NoKernel:
    """A class that stands where a method keeps its chosen kernel's, and does nothing."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    @staticmethod
    def executed_activation_key(weight_key: object, activation_key: object) -> object:
        return activation_key


def _answering(target: str, answer: object, reason: str, importers: tuple[str, ...] = ()) -> Patch:
    """Make a patch under which the target always gives this answer."""
    return Patch(target, reason, OWN_KERNEL, lambda _: lambda *_, **__: answer, (), importers=importers)


def _selector(name: str, module: str, kernel: str) -> Patch:
    plain = functools.partial(pkgutil.resolve_name, f"{LAYERS}.fused_moe.oracle.{module}:{kernel}")
    return Patch(
        f"{LAYERS}.fused_moe.oracle.{module}:{name}",
        "Chooses no kernel, so nothing is refused or padded",
        OWN_KERNEL,
        lambda _: lambda *_, **__: (plain(), NoKernel),
        parameters=(),
        probe=plain,
        importers=METHOD_MODULES,
    )


MARLIN = f"{QUANTISATION}.utils.marlin_utils:check_moe_marlin_supports"
NO_KERNEL = Group(
    "While a method is built for a layer that has no vLLM fallback",
    *(_selector(name, *plain) for name, plain in PLAIN_KERNELS.items()),
    _answering(f"{MARLIN}_config", True, "Marlin's limits are not the plugin's", METHOD_MODULES),
    scoped=True,
)
NOT_MARLIN = Group(
    "While a method is built for offloading, or in CPU mode",
    _answering(
        f"{MARLIN}_layer",
        False,
        "AWQ and GPTQ load as on ROCm, since Marlin's layout is CUDA's",
        (f"{QUANTISATION}.auto_awq", f"{QUANTISATION}.auto_gptq"),
    ),
    _answering(f"{QUANTISATION}.auto_awq:AutoAWQConfig.get_min_capability", -1, "A CPU has no capability"),
    scoped=True,
)
NO_LINEAR_KERNEL = Group(
    "While asymmetric GPTQ's dense layers are built",
    _answering(f"{QUANTISATION}.auto_gptq:choose_mp_linear_kernel", NoKernel, "They are decoded at load"),
    scoped=True,
)

WORKSPACE = "vllm.v1.worker.workspace"
OWN_WORKSPACE = Group(
    "While vLLM's kernels are checked and timed",
    Patch(
        f"{WORKSPACE}:_manager",
        "They grow a workspace that is never freed, and would count as the model's weights",
        "vLLM can shrink its workspace",
        lambda _: None,
        probe=functools.partial(pkgutil.resolve_name, f"{WORKSPACE}:init_workspace_manager"),
    ),
    scoped=True,
)
