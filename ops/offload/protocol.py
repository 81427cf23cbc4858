"""What the mailbox holds, in memory that the card and the CPU share.

The card writes a request and then its number, POSTED. The worker writes the sum and then the same number,
ANSWERED. The card waits for exactly that number, so a late answer to an earlier request is never taken.
A wait that runs out gives NaN, ends all later waits, and fails the step.
"""

import ctypes
from typing import NamedTuple

import torch

from ..checks import MAX_TOP_K, Unsupported
from ..formats.device import Pointer

MOST_TOKENS = 4
# Places in the header, as in mailbox.c. The card writes the first four.
POSTED = 0
LAYER = 1
TOKENS = 2
TOP_K = 3
ANSWERED = 32  # by the worker
STOP = 64  # by Python, as is the next
PRECISION = 65  # the finest type that tokens have come in; the mailbox holds them all as fp32
HEADER_WORDS = 96
# Places in the status, which is on the card.
WAITING, AWAITED, OK = range(3)
HIP_HOST_MALLOC_COHERENT = 0x40000000


class Contents(NamedTuple):
    """These are views of the shared memory. A Triton kernel sees each as a pointer."""

    header: Pointer
    rows: Pointer  # [MOST_TOKENS, MAX_TOP_K]: each slot's expert, or -1 for a slot that is not the CPU's
    weights: Pointer  # the slots' routing weights, in the same shape
    x: Pointer  # [MOST_TOKENS, the largest hidden size]
    sums: Pointer  # the CPU's answer, packed at the layer's own hidden size


def _shared_words(count: int, device: torch.device) -> torch.Tensor:
    """Allocate zeroed int32 host memory that the device's kernels can read and write while they run."""
    if device.type != "cuda" or not torch.version.hip:
        where = "meta" if device.type == "meta" else "cpu"
        return torch.zeros(count, dtype=torch.int32, device=where, pin_memory=device.type == "cuda")
    # A Radeon's kernel may never see the host's writes to torch's pinned memory, so ask HIP for coherent
    # memory. That is small, and is never freed.
    hip = ctypes.CDLL(torch._C.__file__)
    address = ctypes.c_void_p()
    error = hip.hipHostMalloc(ctypes.byref(address), ctypes.c_size_t(4 * count), HIP_HOST_MALLOC_COHERENT)
    if error:
        raise Unsupported(f"there is no coherent host memory (HIP error {error})")
    words = (ctypes.c_int32 * count).from_address(address.value or 0)
    return torch.frombuffer(words, dtype=torch.int32).zero_()


def contents_for(hidden: int, device: torch.device) -> Contents:
    """Allocate a mailbox for layers of up to that hidden size."""
    slot_words = MOST_TOKENS * MAX_TOP_K
    token_words = MOST_TOKENS * hidden
    sizes = [HEADER_WORDS, slot_words, slot_words, token_words, token_words]
    header, rows, weights, x, sums = _shared_words(sum(sizes), device).split(sizes)

    def floats(words: torch.Tensor) -> torch.Tensor:
        return words.view(MOST_TOKENS, -1).view(torch.float32)

    return Contents(header, rows.view(MOST_TOKENS, -1), floats(weights), floats(x), floats(sums))
