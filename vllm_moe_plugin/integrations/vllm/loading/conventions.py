"""How each producer of integer checkpoints lays out its tensors."""

from collections.abc import Mapping

from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from ..upstream.methods import COMPRESSED_INT, QUARK_INT, bits_of, entry_for, has_zero_points
from .stored import Convention


def convention_of(method: FusedMoEMethodBase) -> Convention:
    """Return what the method's config says of the file's tensors."""
    if entry_for(method).kind != "int":
        return Convention()
    bits = bits_of(method)
    symmetric = not has_zero_points(method)
    name = type(method).__name__
    if name == COMPRESSED_INT:
        return Convention(symmetric=symmetric, bits=bits, group=method.weight_quant.group_size or 0)
    by_rows = Convention(transposed=True, packs_rows=True, symmetric=symmetric, bits=bits)
    if name == QUARK_INT:
        return by_rows._replace(awq_order=method.pack_reorder, signed=symmetric, group=method.group_size)
    config = method.quant_config
    if config.linear_quant_method == "gptq":
        return gptq_convention(config.full_config, bits, config.group_size, symmetric)
    return by_rows._replace(awq_order=True, group=config.group_size)


def gptq_convention(config: Mapping[str, object], bits: int, group: int, symmetric: bool) -> Convention:
    is_version_2 = "gptq_v2" in (config.get("checkpoint_format"), config.get("format"))
    zero_offset = 0 if is_version_2 else 1
    return Convention(transposed=True, symmetric=symmetric, zero_offset=zero_offset, bits=bits, group=group)
