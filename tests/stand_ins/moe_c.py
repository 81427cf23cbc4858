"""vLLM's `_moe_C` CUDA library on a CPU. The schemas are read from the real binary."""

import contextlib
import re

import torch


def topk_softmax(weights, ids, _, logits, renormalize, bias, is_padding):
    weights[:], ids[:] = logits.softmax(1).topk(ids.shape[1])
    weights /= weights.sum(1, keepdim=True) if renormalize else 1


def grouped_topk(logits, groups, top_groups, top_k, renormalize, scale, bias, sigmoid):
    assert sigmoid == 1 and renormalize
    keys = (logits.sigmoid() + bias).unflatten(1, (groups, -1))
    dropped = keys.topk(2).values.sum(2).topk(groups - top_groups, largest=False).indices
    keys[torch.arange(len(keys))[:, None], dropped] = -torch.inf
    ids = keys.flatten(1).topk(top_k).indices
    weights = logits.sigmoid().gather(1, ids)
    return scale * weights / weights.sum(1, keepdim=True), ids.int()


def moe_align_block_size(ids, experts, rows, order, owners, padded, expert_map):
    order[:], owners[:], end = ids.numel(), -1, 0
    for expert in range(experts):
        (slots,) = (ids.flatten() == expert).nonzero(as_tuple=True)
        blocks = -(-len(slots) // rows)
        order[end : end + len(slots)], owners[end // rows : end // rows + blocks] = slots, expert
        end += blocks * rows
    padded[0] = end


def moe_sum(partial, out):
    out[:] = partial.float().sum(1)


@contextlib.contextmanager
def loaded(package):
    binary = next(package.glob("_moe_C*.so")).read_bytes()
    with torch.library._scoped_library("_moe_C", "FRAGMENT") as library:
        for op in (topk_softmax, grouped_topk, moe_align_block_size, moe_sum):
            library.define(re.search(rb"\0(%b\(Tensor[^\0]+)" % op.__name__.encode(), binary)[1].decode())
            library.impl(op.__name__, op, "CPU")
        yield
