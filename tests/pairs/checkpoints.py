"""A tiny GLM-4.5 in a case's format, and transformers' blocks that it must equal."""

import itertools
import json

import torch
from safetensors.torch import load_file, save_file

from tests.families import build
from tests.gguf_files import save_gguf
from tests.producers import BLOCK_FP8, PRODUCERS, block_fp8, gptq, grouped, save_packed

HIDDEN = 128
LAYERS = 2
EXPERTS = 8
PARTS = ("gate", "up", "down")


def width_of(case):
    """Under TP, half of it is not a whole number of the format's blocks."""
    ranks = case.tp_size * case.dp_size
    block = 128 if case.format == "FP8" else 32
    return block * (3 * ranks // 2 if case.has("TP") else 2)


def save(case, folder, seed):
    """Returns the checkpoint's path and its twin, whose last layer is the draft's if there is one."""
    folder.mkdir()
    sizes = dict(hidden_size=HIDDEN, moe_intermediate_size=width_of(case), num_attention_heads=4)
    twin = build("glm4_moe", num_hidden_layers=LAYERS + case.has("MTP"), num_nextn_predict_layers=0, **sizes)
    torch.manual_seed(seed)
    for name, tensor in twin.state_dict().items():
        if ".mlp." in name:
            tensor.normal_(std=0.1)
    twin = twin.bfloat16().float()
    if case.format == "GGUF":
        types = {r"blk\.1\..*_exps": "Q4_0"} if case.has("rules") else {}
        edit = _name_the_draft if case.has("MTP") else None
        return save_gguf(twin, folder / "model.gguf", types | {"_exps": "Q8_0"}, edit), twin
    twin = save_packed(twin.bfloat16(), folder, *_packing(case)).float()
    _edit_files(case, folder)
    return folder, twin


def _packing(case):
    """Returns the config, the packer, and the layers that are packed."""
    if case.format == "bf16":
        return None, None, None
    if case.format == "GPTQ" and case.has("rules"):
        scheme, first = gptq(4, 32, symmetric=False)
        second = gptq(8, 64, symmetric=True)[1]
        rule = {r"+:.*layers\.1\..*": dict(bits=8, group_size=64, sym=True)}
        packers = itertools.chain([first] * 3 * EXPERTS, itertools.repeat(second))
        return scheme | dict(dynamic=rule), lambda matrix: next(packers)(matrix), None
    layers = (0, 2) if case.has("rules") else None
    if case.format == "FP8":
        return BLOCK_FP8, block_fp8, layers
    scheme, pack, _ = grouped(case.format, 32) if case.format in PRODUCERS else ()
    return scheme, pack, layers


def _drafts_own():
    return {
        "enorm": torch.ones(HIDDEN),
        "hnorm": torch.ones(HIDDEN),
        "eh_proj": torch.randn(HIDDEN, 2 * HIDDEN),
    }


def _name_the_draft(tensors, values):
    values["nextn_predict_layers"] = 1
    own = _drafts_own() | {"shared_head_norm": torch.ones(HIDDEN)}
    tensors.update({f"blk.{LAYERS}.nextn.{name}.weight": each for name, each in own.items()})


def _edit_files(case, folder):
    config = json.loads((folder / "config.json").read_text())
    scheme = config.pop("quantization_config")
    if scheme:
        # The draft's modules have other names in vLLM than in the file.
        plain = [
            name.replace(f"layers.{LAYERS}.", f"layers.{LAYERS}.mtp_block.") for name in scheme["ignore"]
        ]
        plain += [*scheme["ignore"], f"model.layers.{LAYERS}.shared_head.head"]
        tables = [name for name in plain if name.endswith(".experts")]
        plain += [
            f"{name}.{each}.{part}_proj" for name in tables for each in range(EXPERTS) for part in PARTS
        ]
        config["quantization_config"] = scheme | dict.fromkeys(("ignore", "modules_to_not_convert"), plain)
    if case.has("MTP"):
        config |= dict(num_hidden_layers=LAYERS, num_nextn_predict_layers=1)
        tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
        own = _drafts_own() | {"shared_head.norm": torch.ones(HIDDEN)}
        own["shared_head.head"] = tensors["lm_head.weight"].clone()
        own["embed_tokens"] = tensors["model.embed_tokens.weight"].clone()
        tensors |= {f"model.layers.{LAYERS}.{name}.weight": each.bfloat16() for name, each in own.items()}
        save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
