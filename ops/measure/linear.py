"""Check a packed matrix's kernels against its decoded rows, and time them beside a rival's."""

import contextlib
import functools
from collections.abc import Mapping

import torch

from ..backends.base import PROJECTION_EDGES
from ..backends.linear import Product
from ..formats import Weight
from ..formats.base import ROW_TILE
from .compare import FP8_ACTIVATION_TOLERANCE, row_error, tolerance
from .samples import Sampler
from .timing import time_side_by_side

OURS, MARGIN = "plugin", 1.05


def race(table: Weight, products: Mapping[str, Product], dtype: torch.dtype, timed: bool) -> dict[int, str]:
    """The winner of each range, or "" if none is right. A rival may round the tokens to 8 bits."""
    (_, count, depth), device, winners = table.shape, table.data.device, {}
    ends = range(min(count, 4 * ROW_TILE)), range(max(0, count - 4 * ROW_TILE), count)
    rows = torch.cat([table.decode_rows(0, each) for each in ends])
    for edge in PROJECTION_EDGES:
        x, right = Sampler(device, edge).normal(edge if timed else min(edge, 65), depth, dtype=dtype), []
        for name, product in products.items():
            with contextlib.suppress(Exception):  # one that cannot run has lost
                error = row_error(product(x)[:, [*ends[0], *ends[1]]], x.float() @ rows.T)
                if error <= (tolerance(dtype) if name == OURS else FP8_ACTIVATION_TOLERANCE):
                    right.append(name)
        if timed and len(right) > 1:
            timings = time_side_by_side([[functools.partial(products[name], x)] for name in right], device)
            times = {name: each.median_us for name, each in zip(right, timings, strict=True)}
            right.sort(key=lambda name: times[name] / (MARGIN if name == OURS else 1))
        winners[edge] = right[0] if right else ""
    return winners
