"""Real PEFT adapters."""

import copy

import torch

ON_EXPERTS = dict(target_modules=[], target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"])


def adapted(model, folder, seed, **targets):
    """Saves an adapter, and gives the model that has it."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    tuned = get_peft_model(copy.deepcopy(model), LoraConfig(r=4, lora_alpha=8, **targets))
    for name, tensor in tuned.requires_grad_(False).named_parameters():
        if "lora_" in name:
            tensor.copy_((torch.randn_like(tensor) / 6).bfloat16())
    tuned.save_pretrained(folder)
    return tuned.merge_and_unload()
