"""What a loaded vLLM model holds, in one form whatever it was loaded from."""

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model

from tests.real_vllm import inspecting_in_process, runners_of
from vllm_moe_plugin.integrations.gguf.loader.linear import PackedLinear
from vllm_moe_plugin.integrations.vllm.upstream.describe import experts_of

MTP = dict(method="mtp", num_speculative_tokens=1)


def weights_of(model):
    """Return every weight as floats, by the name that it has when it comes from safetensors."""
    found = {name: each.data for name, each in model.named_parameters()}
    for name, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        if isinstance(method, PackedLinear) and (parts := method.packed_parts(module)):
            found[f"{name}.weight"] = torch.cat([part.decode(0, torch.float32) for part in parts])
    layers = {runner.routed_experts for runner in runners_of(model)}
    for name, module in model.named_modules():
        if module in layers:
            for prefix, table in zip(("w13", "w2"), experts_of(module).matrices, strict=True):
                found[f"{name}.{prefix}_weight"] = table.decode(slice(None), torch.float32)
    return {
        name: each.clone() for name, each in found.items() if "qweight" not in name and "packed_" not in name
    }


def assert_same_weights(found, expected, rounding=0.0):
    """`rounding` is the relative distance that a file's types may put between two tensors."""
    assert found.keys() == expected.keys()
    for name, theirs in expected.items():
        ours = found[name]
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):  # less the padding of the vocabulary
            rows = theirs.any(1)
            ours = ours[rows]
            theirs = theirs[rows]
        # In F32 too, the converter takes an exponential of some tensors, and adds 1 to others.
        assert (ours - theirs).norm() <= (rounding + 1e-6) * theirs.norm(), name


def load_draft(config):
    """Load the MTP draft as a worker does after its target."""
    with set_current_vllm_config(config), inspecting_in_process():
        return get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)


def own_weights_of(draft):
    """Return a draft's weights, less those that vLLM replaces with its target's."""
    shared = ("embed_tokens.weight", "head.weight")
    return {name: each for name, each in weights_of(draft).items() if not name.endswith(shared)}


def speculation(**more):
    return dict(speculative_config=MTP | more)
