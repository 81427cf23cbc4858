"""Checkpoints with quantised experts, and their dequantised twins.

The other layers stay as they are: vLLM's quantised linear kernels do not run on the host platform.
"""

import json
import re

import torch
from safetensors.torch import load_file, save_file

EXPERT = re.compile(r"\.experts\.\d+\.")
FLOAT8 = dict(type="float", num_bits=8, symmetric=True)


def _compressed(weights, activations):
    group = dict(targets=["Linear"], weights=FLOAT8 | weights, input_activations=FLOAT8 | activations)
    return dict(quant_method="compressed-tensors", format="float-quantized", config_groups={"all": group})


# The config, the name of the scales, and the rows and columns under one scale (0 is all).
FP8_LAYOUTS = {
    "block": (
        dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128]),
        "weight_scale_inv",
        (128, 128),
    ),
    "static tensor": (dict(quant_method="fp8", activation_scheme="static"), "weight_scale", (0, 0)),
    "compressed channel": (
        _compressed(dict(strategy="channel"), dict(strategy="token", dynamic=True)),
        "weight_scale",
        (1, 0),
    ),
    "compressed block": (
        _compressed(
            dict(strategy="block", block_structure=[128, 128]),
            dict(strategy="group", group_size=128, dynamic=True),
        ),
        "weight_scale",
        (128, 128),
    ),
}


def to_fp8(weight, rows, columns):
    blocks = (
        weight.float().unflatten(1, (-1, columns or weight.shape[1])).unflatten(0, (-1, rows or len(weight)))
    )
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    data = (blocks / scale).to(torch.float8_e4m3fn)
    return data.reshape(weight.shape), scale[:, 0, :, 0], (data.float() * scale).reshape(weight.shape)


def save_fp8(model, folder, layout="block", scale_by=1):
    """Returns the twin."""
    model.save_pretrained(folder)
    scheme, scale_name, block = FP8_LAYOUTS[layout]
    path = folder / "model.safetensors"
    tensors, stored = load_file(path), {}
    for name in filter(EXPERT.search, tensors):
        data, scale, decoded = to_fp8(tensors[name], *block)
        tensors[name], stem = decoded.to(model.dtype), name.removesuffix("weight")
        stored |= {name: data, stem + scale_name: scale_by * (scale if any(block) else scale.reshape(()))}
        if layout.startswith("static"):
            stored[stem + "input_scale"] = torch.tensor(0.5)
    save_file(tensors, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)
    twin = type(model).from_pretrained(folder, dtype=model.dtype).requires_grad_(False)
    save_file(tensors | stored, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)
    plain = [name.removesuffix(".weight") for name in tensors if not EXPERT.search(name)]
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = scheme | {"ignored_layers": plain, "ignore": plain}
    (folder / "config.json").write_text(json.dumps(config))
    return twin
