"""Move real layers' experts by vLLM's own EPLB code."""

import torch
from vllm.distributed.eplb.eplb_communicator import create_eplb_communicator
from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace


def place(runner, logical, experts):
    """Tell a layer's router which expert each slot has. Returns the count of tokens that it keeps."""
    most = int(logical.bincount().max())
    copies = torch.full((experts, most), -1)
    for expert in range(experts):
        slots = (logical == expert).nonzero().flatten()
        copies[expert, : len(slots)] = slots
    load = torch.zeros(1, len(logical), dtype=torch.int32)
    runner.set_eplb_state(0, load, copies[None], logical.bincount()[None])
    runner.router.eplb_state.should_record_tensor = torch.tensor(True)
    runner.router.eplb_state.num_unpadded_tokens_tensors = [torch.tensor(99, dtype=torch.int32)]
    return load


def move(runner, old, new, group):
    weights = [list(runner.get_expert_weights())]
    buffer = list(map(torch.empty_like, weights[0]))
    mover = create_eplb_communicator(group, "torch_gloo", weights, buffer)
    rearrange_expert_weights_inplace(old[None], new[None], weights, buffer, group.cpu_group, mover)


def rearrange(runners, experts, group):
    """Give nearly every slot another expert, and other experts the spare slots."""
    for runner in runners:
        old = torch.arange(runner.moe_config.num_experts) % experts
        new = (old * 3 + 5).flip(0) % experts
        move(runner, old, new, group)
        place(runner, new, experts)
