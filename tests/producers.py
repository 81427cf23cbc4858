"""Low-bit checkpoints of one matrix, packed or decoded by each format's own library wherever one runs here.

A producer has a `quantization_config`, and a function from a matrix to its tensors and their values.
"""

import functools
import json

import torch
from compressed_tensors import compressors
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file

from tests.families import build
from tests.quantised import to_fp8

COMPRESSORS = {
    "pack-quantized": compressors.PackedQuantizationCompressor,
    "int-quantized": compressors.IntQuantizationCompressor,
    "mxfp4-pack-quantized": compressors.MXFP4PackedCompressor,
    "nvfp4-pack-quantized": compressors.NVFP4PackedCompressor,
}


def compressed(preset, format, **changes):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | changes)

    def pack(matrix):
        groups = matrix.unflatten(1, (-1, scheme.weights.group_size or matrix.shape[1]))
        given = {"weight": matrix}
        if "nvfp4" in format:
            bound = torch.tensor([2.0])  # one for all: gate and up share theirs in real checkpoints
            given["weight_global_scale"] = generate_gparam(-bound, bound)
        given["weight_scale"], given["weight_zero_point"] = calculate_qparams(
            groups.amin(2), groups.amax(2), scheme.weights, given.get("weight_global_scale")
        )
        tensors = COMPRESSORS[format].compress(given, scheme)
        values = COMPRESSORS[format].decompress(tensors, scheme)["weight"]
        if "nvfp4" in format and scheme.input_activations:
            tensors["input_global_scale"] = torch.tensor([100.0])
        return tensors, values

    groups = {"all": scheme.model_dump(mode="json") | {"format": format}}
    return dict(quant_method="compressed-tensors", format=format, config_groups=groups), pack


def awq(matrix, group=64):
    """The library only unpacks, so the codes are random."""
    rows, columns = matrix.shape
    words = (
        torch.randint(-(2**31), 2**31, (n, rows // 8), dtype=torch.int32) for n in (columns, columns // group)
    )
    tensors = dict(zip(("qweight", "qzeros"), words, strict=True))
    tensors["scales"] = ((1 + torch.rand(columns // group, rows)) * matrix.float().std() / 10).to(
        matrix.dtype
    )
    codes, zeros = AutoAWQConverter.reverse_awq_order(
        *AutoAWQConverter.unpack_awq(*list(tensors.values())[:2], 4), 4
    )
    values = ((codes & 15) - (zeros & 15).repeat_interleave(group, 0)) * tensors[
        "scales"
    ].float().repeat_interleave(group, 0)
    return tensors, values.T


def gptq(bits, group, symmetric, version="gptq"):
    def pack(matrix):
        from neural_compressor.torch.algorithms.weight_only.modules import INCWeightOnlyLinear

        (rows, columns), top = matrix.shape, 2**bits
        scales = (
            ((1 + torch.rand(rows, -(-columns // group))) * matrix.float().std() * 2 / top).bfloat16().float()
        )
        zeros = (
            None if symmetric else torch.randint(top // 2 - 2, top // 2 + 2, scales.shape, dtype=torch.int32)
        )
        codes = torch.randint(top, matrix.shape, dtype=torch.int32) - top // 2 * symmetric
        linear = INCWeightOnlyLinear(
            columns, rows, bits=bits, group_size=group, zp=not symmetric, use_optimum_format=True
        )
        linear.pack(codes, scales, zeros, None)
        tensors = {name: getattr(linear, name).clone() for name in ("qweight", "scales", "qzeros")}
        if version == "gptq_v2":  # INC writes the first, which stores each zero point less one
            tensors["qzeros"] += sum(1 << shift for shift in range(0, 32, bits))
        return tensors, linear.recover()

    scheme = dict(quant_method="gptq", bits=bits, group_size=group, sym=symmetric, desc_act=False)
    return scheme | dict(checkpoint_format=version), pack


def mxfp4(matrix):
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

    scale, data = to_mx(matrix.float(), torch.float4_e2m1fn_x2, 32)
    values = to_dtype(data, scale, torch.float4_e2m1fn_x2, 32, torch.float32)
    return dict(
        weight=data.view(torch.uint8), weight_scale=scale.view(torch.uint8).view(len(matrix), -1)
    ), values


def modelopt_nvfp4(matrix, headroom=1):
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    factor = torch.tensor(headroom / (448 * 6))
    packed = NVFP4Tensor.to_nvfp4(matrix.float(), per_tensor_scale=factor)
    tensors = dict(weight=packed.qdata.view(torch.uint8), weight_scale=packed.scale.view(len(matrix), -1))
    return tensors | dict(weight_scale_2=factor, input_scale=torch.tensor(0.01)), packed.dequantize(
        torch.float32
    )


def fp8(block, matrix, static=False):
    if not any(block):
        matrix[0, 0] = 0.5  # vLLM rounds gate and up again unless their scales are equal
    data, scale, values = to_fp8(matrix, *block)
    scale = scale.reshape(()) if not any(block) else scale.flatten() if block == (1, 0) else scale
    return dict(weight=data, weight_scale=scale) | (
        {"input_scale": torch.tensor(1 / 32)} if static else {}
    ), values


def block_fp8(matrix):
    tensors, values = fp8((128, 128), matrix)
    return dict(weight=tensors["weight"], weight_scale_inv=tensors["weight_scale"]), values


def quark_int4(matrix, group=64):
    """Quark's "reorder" is AWQ's packing."""
    tensors, values = awq(matrix, group)
    return dict(zip(("weight", "weight_zero_point", "weight_scale"), tensors.values(), strict=True)), values


def quark_int8(matrix):
    scale = matrix.float().abs().amax(1) / 127
    data = (matrix / scale[:, None]).round().to(torch.int8)
    return dict(weight=data, weight_scale=scale), data * scale[:, None]


def quark(weight, inputs=None):
    scheme = dict(
        weight=dict(is_dynamic=False, symmetric=True) | weight,
        input_tensors=inputs and dict(is_dynamic=True, symmetric=True) | inputs,
    )
    export = dict(kv_cache_group=[], pack_method="reorder")
    return dict(
        quant_method="quark",
        global_quant_config=scheme,
        layer_quant_config={},
        layer_type_quant_config={},
        exclude=[],
        export=export,
    )


MX = dict(dtype="fp4", qscheme="per_group", group_size=32, scale_format="e8m0")
E4M3 = dict(dtype="fp8_e4m3", qscheme="per_channel")
INT8 = dict(dtype="int8", qscheme="per_channel")
BLOCK_FP8 = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
# The format that the plugin should see, the config, and the packer.
PRODUCERS = {
    "AWQ": (
        "int4_group32",
        dict(quant_method="awq", bits=4, group_size=64, zero_point=True, version="gemm"),
        awq,
    ),
    "GPTQ": ("int4_group32", *gptq(4, 32, symmetric=False)),
    "GPTQ symmetric": ("int4", *gptq(4, 128, symmetric=True)),
    "GPTQ 8 bits": ("int8", *gptq(8, 128, symmetric=True)),
    "CT W4A16": ("int4_group32", *compressed("W4A16", "pack-quantized", group_size=32)),
    "CT W4A16 asymmetric": ("int4", *compressed("W4A16_ASYM", "pack-quantized")),
    "CT W8A16": ("int8", *compressed("W8A16", "pack-quantized", strategy="channel", group_size=None)),
    "CT W8A16 asymmetric": (
        "int8",
        *compressed("W8A16", "pack-quantized", strategy="group", group_size=128, symmetric=False),
    ),
    "CT W8A8": ("int8", *compressed("W8A8", "int-quantized")),
    "CT MXFP4": ("mxfp4", *compressed("MXFP4A16", "mxfp4-pack-quantized")),
    "CT NVFP4": ("nvfp4", *compressed("NVFP4", "nvfp4-pack-quantized")),
    "CT NVFP4 weight-only": ("nvfp4", *compressed("NVFP4A16", "nvfp4-pack-quantized")),
    "store_dtype": ("mxfp4", BLOCK_FP8 | dict(store_dtype="mxfp4"), mxfp4),
    "ModelOpt NVFP4": (
        "nvfp4",
        dict(quant_method="modelopt", quant_algo="NVFP4", group_size=16),
        modelopt_nvfp4,
    ),
    "ModelOpt NVFP4 weight-only": (
        "nvfp4",
        dict(quant_method="modelopt", quant_algo="W4A16_NVFP4", group_size=16),
        modelopt_nvfp4,
    ),
    "ModelOpt FP8": (
        "fp8",
        dict(quant_method="modelopt", quant_algo="FP8"),
        functools.partial(fp8, (0, 0), static=True),
    ),
    "Quark int4": (
        "int4_group32",
        quark(dict(dtype="uint4", qscheme="per_group", group_size=64, symmetric=False)),
        quark_int4,
    ),
    "Quark int8": ("int8", quark(INT8, INT8), quark_int8),
    "Quark MXFP4": ("mxfp4", quark(MX, MX), mxfp4),
    "Quark MXFP4 weight-only": ("mxfp4", quark(MX), mxfp4),
    "Quark FP8": ("fp8", quark(E4M3, E4M3), functools.partial(fp8, (1, 0))),
    "Quark FP8 blocks": (
        "fp8_block128",
        quark(
            E4M3 | dict(qscheme="per_block", block_size=[128, 128]),
            E4M3 | dict(qscheme="per_group", group_size=128),
        ),
        functools.partial(fp8, (128, 128)),
    ),
}


def grouped(producer, group):
    """Its config and packer, in such groups if it has a choice, and what a width must be a multiple of."""
    format, scheme, pack = PRODUCERS[producer]
    if producer == "AWQ":
        return scheme | dict(group_size=group), functools.partial(awq, group=group), group
    if producer == "Quark int4":
        weight = scheme["global_quant_config"]["weight"] | dict(group_size=group)
        return quark(weight), functools.partial(quark_int4, group=group), group
    if producer.startswith("GPTQ"):
        return *gptq(scheme["bits"], group, scheme["sym"]), 32
    if producer.startswith("CT W4A16"):
        return *compressed(
            "W4A16_ASYM" if "asym" in producer else "W4A16", "pack-quantized", group_size=group
        ), group
    return (
        scheme,
        pack,
        128 if "128" in format or "asymmetric" in producer else 16 if format == "nvfp4" else 32,
    )


def _rewrite(folder, tensors, scheme):
    for old in folder.glob("model*.safetensors*"):
        old.unlink()
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))


def save_packed(model, folder, scheme, pack, layers=None):
    """A checkpoint with only its experts packed. `model` becomes its twin, and is returned."""
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    tensors = {name: each.clone() for name, each in model.state_dict().items() if ".experts." not in name}
    plain = [name.removesuffix(".weight") for name in tensors]
    tables = [(name, each) for name, each in model.named_modules() if name.endswith(".experts")]
    for place, (stem, table) in enumerate(tables):
        is_packed = scheme and (layers is None or place in layers)
        plain += [] if is_packed else [stem]
        parts = "gate_proj", "up_proj", "down_proj"
        for expert, (gate_up, down) in enumerate(zip(table.gate_up_proj, table.down_proj, strict=True)):
            for part, matrix in zip(parts, (*gate_up.chunk(2), down), strict=True):
                stored, values = pack(matrix.clone()) if is_packed else ({"weight": matrix.clone()}, matrix)
                tensors |= {f"{stem}.{expert}.{part}.{name}": each for name, each in stored.items()}
                matrix.copy_(values)
    _rewrite(folder, tensors, scheme and scheme | dict(ignore=plain, modules_to_not_convert=plain))
    return model


def save_gpt_oss(folder):
    """Returns the twin, which transformers' own MXFP4 decoder fills."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = build("gpt_oss").bfloat16()
    model.save_pretrained(folder)
    tensors = {name: each.clone() for name, each in model.state_dict().items()}
    for name, table in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            data, scale = (
                torch.stack(each)
                for each in zip(
                    *(mxfp4(each.T.contiguous())[0].values() for each in tensors.pop(name)), strict=True
                )
            )
            tensors |= {f"{name}_blocks": data.unflatten(2, (-1, 16)), f"{name}_scales": scale}
            table.copy_(convert_moe_packed_tensors(tensors[f"{name}_blocks"], scale))
    _rewrite(folder, tensors, dict(quant_method="mxfp4"))
    return model
