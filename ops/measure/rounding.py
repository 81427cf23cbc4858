"""Compare a kernel whose activations are FP8 with a reference that rounds them in the same way.

Beside an exact reference, a right result can be a sixth off where a few neurons outweigh the rest. Beside
one that rounds alike, a limit can be tight and still never stop a right kernel.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from ..backends.reference import Round
from ..formats import Weight
from .compare import row_error

ALIKE = 0.03  # the limit where both GEMMs' inputs are rounded as the kernel rounds them
# Where the second's rounding is hidden inside a vendor's op: FP8 may change each value by a sixteenth.
HIDDEN = 0.08
# A kernel's sums differ from the reference's by about this much before they are rounded.
NUDGE = 2**-8
TIE = 2**-16  # a value this near the middle between two of FP8's goes where the last bit of a division says

Reference = Callable[[Round | None, Round | None], torch.Tensor]
Scale = Callable[[torch.Tensor, Weight, int], torch.Tensor]  # it takes what a `Round` does


def scaled_by(scale_of: Scale, largest: float, nudge: float = 1.0) -> Round:
    """Return a rounding to the consumer's FP8. `nudge` moves each value first, but not its scale."""

    def round_rows(rows: torch.Tensor, consumer: Weight, expert: int) -> torch.Tensor:
        scale = scale_of(rows, consumer, expert)
        return (rows * nudge / scale).clamp(-largest, largest).to(consumer.data.dtype).float() * scale

    return round_rows


def as_the_weights(largest: float, nudge: float = 1.0) -> Round:
    """Round by the matrix's static scale if it has one, or else by each of its blocks, or each row."""

    def scale_of(rows: torch.Tensor, consumer: Weight, expert: int) -> torch.Tensor:
        if consumer.static_scale is not None:
            return consumer.static_scale.float().flatten().expand(consumer.shape[0])[expert].to(rows.device)
        columns = rows.shape[1]
        block = consumer.format.scale_block or columns
        sizes = F.pad(rows.abs(), (0, -columns % block)).unflatten(1, (-1, block)).amax(2)
        return sizes.clamp(min=1e-20).repeat_interleave(block, 1)[:, :columns] / largest

    return scaled_by(scale_of, largest, nudge)


def without_ties(x: torch.Tensor, consumer: Weight, largest: float) -> torch.Tensor:
    """Zero the values of random tokens that could round either way. In 16 bits, many lie exactly between."""
    rows = x.cpu().float()
    batch_scale = rows.abs().max() / largest
    is_tie = torch.zeros_like(rows, dtype=torch.bool)
    for way in (
        functools.partial(as_the_weights, largest),
        functools.partial(scaled_by, lambda *_: batch_scale, largest),
    ):
        is_tie |= way(1 + TIE)(rows, consumer, 0) != way(1 - TIE)(rows, consumer, 0)
    return x.masked_fill(is_tie.to(x.device), 0)


def error_rounded_alike(out: torch.Tensor, reference: Reference, largest: float) -> float:
    """Return the worst row's error, for a kernel that rounds both inputs as `as_the_weights` does."""
    tokens = as_the_weights(largest)
    expected = reference(tokens, tokens)
    error = row_error(out, expected)
    if error <= ALIKE:
        return error
    # A value that lies between two of FP8's may have gone to either. Allow each row what that can change.
    above = reference(tokens, as_the_weights(largest, nudge=1 + NUDGE))
    below = reference(tokens, as_the_weights(largest, nudge=1 - NUDGE))
    allowance = (above.float() - below.float()).norm(dim=1)
    distance = (out.to(expected.device).float() - expected.float()).norm(dim=1)
    errors = (distance - allowance).clamp(min=0) / expected.float().norm(dim=1).clamp(min=1e-30)
    return float(errors.nan_to_num(torch.inf).max())


def error_rounded_inside(out: torch.Tensor, reference: Reference, largest: float, batch_size: float) -> float:
    """Return the worst row's error, for an op with dynamic scales that we do not see.

    The tokens may be scaled by row, by the batch's largest value `batch_size`, by a power of two, or not be
    rounded at all. The first way that fits is taken.
    """

    def row_scale(rows: torch.Tensor, *_: object) -> torch.Tensor:
        return rows.abs().amax(1, keepdim=True).clamp(min=1e-20) / largest

    ways = (
        scaled_by(row_scale, largest),
        None,
        scaled_by(lambda rows, *_: rows.new_tensor(batch_size / largest), largest),
        scaled_by(lambda rows, *_: row_scale(rows).log2().ceil().exp2(), largest),
    )
    best = torch.inf
    for way in ways:
        best = min(best, row_error(out, reference(way, None)))
        if best <= HIDDEN:
            break
    return best
