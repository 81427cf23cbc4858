"""How a checkpoint stores its experts, from its config alone."""

import re
from fnmatch import fnmatchcase
from typing import Any

from ..ops.checks import Unsupported
from ..ops.formats.fp8 import BLOCK_SIZES, fp8_name
from ..plan.record import Scheme

SKIP_LISTS = ("ignored_layers", "modules_to_not_convert", "ignore", "exclude", "exclude_modules")


def scheme_of(config: dict[str, Any]) -> Scheme | None:
    """Raises Unsupported."""
    given = config.get("quantization_config")
    if not given:
        return None
    try:
        method = given["quant_method"].lower()
        if method not in READERS:
            raise Unsupported(f"the plugin has no decoder for these {method} weights")
        if method == "fp8" and (stored := _experts_dtype(config)) != "fp8":
            return _overruled(stored, given)
        return READERS[method](given)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"quantization_config is damaged ({error!r}); fetch the config again") from error


def is_left_unquantised(config: dict[str, Any], layer: str) -> bool:
    """Each producer has its own key for the list, and writes names, parents, globs or `re:` patterns."""
    given = config.get("quantization_config") or {}
    given = given | given.get("quantization", {})
    patterns = [each for key in SKIP_LISTS for each in given.get(key) or ()]
    patterns += [f"re:{each[2:]}" for each in given.get("dynamic") or () if each.startswith("-:")]  # GPTQ's
    names = layer, f"{layer}.0.down_proj", f"{layer}.0.w2"

    def matches(pattern: str, name: str) -> bool:
        if pattern.startswith("re:"):
            return bool(re.match(pattern[3:], name))
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")

    try:
        # The text model is built alone, with no wrapper's prefix.
        return any(
            matches(re.sub(r"language_model\\?\.", "", each), name) for each in patterns for name in names
        )
    except (re.error, TypeError) as error:
        raise ValueError(f"quantization_config lists a bad name ({error}); fetch the config again") from error


def _experts_dtype(config: dict[str, Any]) -> str:
    usual = "fp4" if config["model_type"].startswith("deepseek_v4") else "fp8"
    return config["quantization_config"].get("store_dtype") or config.get("expert_dtype") or usual


def _overruled(stored: str, given: dict[str, Any]) -> Scheme:
    if stored not in ("fp4", "mxfp4"):
        raise Unsupported(f"the plugin has no decoder for experts stored as {stored}")
    if str(given.get("moe_quant_algo")).upper() == "NVFP4":
        return Scheme("nvfp4", "modelopt", "FP4")
    return Scheme("mxfp4", "store_dtype" if "store_dtype" in given else "expert_dtype")


def _fp8(producer: str, block: Any, static: bool) -> Scheme:
    if block is not None and not (isinstance(block, list) and [type(side) for side in block] == [int, int]):
        raise ValueError(
            f"the FP8 block (weight_block_size) is {block}; expected two sizes, such as [128, 128]"
        )
    if block and not set(block) <= set(BLOCK_SIZES):
        raise Unsupported(f"its FP8 blocks are {block}, and the plugin reads sides of {BLOCK_SIZES}")
    return Scheme(fp8_name(block[1] if block else 0), producer, "FP8", static_scales=static)


def _integers(producer: str, bits: int, group: int | None, symmetric: bool, activations: str = "") -> Scheme:
    if bits not in (4, 8):
        raise Unsupported(f"the weights have {bits} bits, and the plugin reads 4 or 8")
    return Scheme(f"int{bits}", producer, activations, group=max(group or 0, 0), symmetric=symmetric)


def _gptq(given: dict[str, Any]) -> Scheme:
    if given.get("desc_act") and given["group_size"] != -1:
        raise Unsupported("the weights' columns are in act-order (desc_act), which vLLM refuses too")
    return _integers("gptq", given["bits"], given["group_size"], given.get("sym", True))


def _awq(given: dict[str, Any]) -> Scheme:
    bits, group = given.get("bits") or given["w_bit"], given.get("group_size") or given["q_group_size"]
    return _integers("awq", bits, group, not given.get("zero_point", True))


def _compressed(given: dict[str, Any]) -> Scheme:
    groups = list(given["config_groups"].values())
    # A mixed checkpoint names its experts, or leaves them to the group that takes every linear layer.
    named = [
        each for each in groups if any("expert" in name or "mlp" in name for name in each.get("targets", ()))
    ]
    schemes = {_compressed_group(each) for each in named or groups}
    if len(schemes) != 1:
        raise Unsupported(f"its experts could be in any of {len(schemes)} schemes; the server's log will say")
    return schemes.pop()


def _compressed_group(group: dict[str, Any]) -> Scheme:
    weights, inputs, producer = group["weights"], group.get("input_activations") or {}, "compressed-tensors"
    kind, size = (weights.get("type", "int"), weights["num_bits"]), weights.get("group_size")
    activations = f"{'FP' if inputs.get('type') == 'float' else 'int'}{inputs['num_bits']}" if inputs else ""
    if weights.get("actorder") in ("group", "dynamic", True):
        raise Unsupported("the weights' columns are in act-order, which vLLM refuses too")
    if kind == ("float", 8) and activations == "FP8" and size != 32:
        return _fp8(producer, weights.get("block_structure"), not inputs.get("dynamic"))
    if kind == ("float", 4) and size in (16, 32) and activations in ("", "FP4"):
        return Scheme("nvfp4" if size == 16 else "mxfp4", producer, activations)
    if kind[0] == "int" and (not inputs or (kind[1], activations) == (8, "int8")):
        return _integers(producer, kind[1], size, weights.get("symmetric", True), activations)
    raise Unsupported(f"the plugin has no decoder for these {producer} weights")


def _quark(given: dict[str, Any]) -> Scheme:
    layers = given.get("layer_quant_config") or {}
    scheme = next((each for name, each in layers.items() if ".experts" in name), given["global_quant_config"])
    weights, inputs = scheme["weight"], scheme.get("input_tensors") or {}
    dtype = weights["dtype"] if isinstance(weights, dict) else "two-stage"
    activations = (
        inputs.get("dtype", "").partition("_")[0].replace("fp", "FP") if isinstance(inputs, dict) else ""
    )
    if dtype == "fp8_e4m3" and activations == "FP8" and weights["qscheme"] != "per_group":
        block = weights["block_size"] if weights["qscheme"] == "per_block" else None
        return _fp8("quark", block, not inputs.get("is_dynamic"))
    if dtype == "fp4" and weights.get("group_size") == 32:
        return Scheme("mxfp4", "quark", activations)
    if (dtype, activations) in (("int4", ""), ("uint4", ""), ("int8", "int8")):
        return _integers(
            "quark", int(dtype[-1]), weights.get("group_size"), weights["symmetric"], activations
        )
    raise Unsupported(f"the plugin has no decoder for Quark's {dtype} weights")


def _modelopt(given: dict[str, Any]) -> Scheme:
    algorithm = given.get("quantization", given)["quant_algo"].upper()
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        return Scheme("nvfp4", "modelopt", "FP4" * (algorithm == "NVFP4"))
    if algorithm == "FP8":
        return _fp8("modelopt", None, static=True)
    raise Unsupported(f"the plugin has no decoder for ModelOpt's {algorithm} weights")


READERS = {
    "fp8": lambda given: _fp8(
        "fp8", given.get("weight_block_size"), given.get("activation_scheme") == "static"
    ),
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed,
    "quark": _quark,
    "modelopt": _modelopt,
    "mxfp4": lambda _: Scheme("mxfp4", "gpt-oss"),
}
