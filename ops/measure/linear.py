"""Check a packed matrix's kernels against its decoded rows, and time them beside a rival's."""

import functools
from collections.abc import Mapping

import torch

from ..backends.base import PROJECTION_EDGES
from ..backends.linear import Product
from ..formats import Weight
from ..formats.base import ROW_TILE
from .compare import FP8_ACTIVATION_TOLERANCE, row_error, tolerance
from .contest import Clock, Entrant, Standings, contest
from .samples import Sampler

OURS = "plugin"
CHECKED_ROWS = 4 * ROW_TILE  # at each end of the matrix
UNTIMED_TOKENS = 65  # enough to reach every kernel


def race(
    table: Weight, products: Mapping[str, Product], dtype: torch.dtype, clock: Clock | None
) -> dict[int, Standings[str]]:
    """Rank the products in each range of token counts, by the count at which it ends."""
    _, count, depth = table.shape
    ends = range(min(count, CHECKED_ROWS)), range(max(0, count - CHECKED_ROWS), count)

    @functools.cache
    def decoded_ends() -> torch.Tensor:
        return torch.cat([table.decode_rows(0, rows) for rows in ends])

    def entrant(name: str, edge: int) -> Entrant[str]:
        """Make a contest's entrant of one product, for the range that ends at `edge` tokens."""
        tokens = edge if clock else min(edge, UNTIMED_TOKENS)
        drawn = functools.cache(lambda: Sampler(table.data.device, edge).normal(tokens, depth, dtype=dtype))
        # A rival may round the tokens to 8 bits.
        limit = tolerance(dtype) if name == OURS else FP8_ACTIVATION_TOLERANCE

        def check() -> str:
            x = drawn()
            actual = products[name](x)[:, [*ends[0], *ends[1]]]
            expected = x.float() @ decoded_ends().T
            error = row_error(actual, expected)
            return f"wrong at {tokens} tokens (error {error:.3g}, limit {limit:g})" if error > limit else ""

        return Entrant(
            name, check, lambda: [functools.partial(products[name], drawn())], is_rival=name != OURS
        )

    return {edge: contest([entrant(name, edge) for name in products], clock) for edge in PROJECTION_EDGES}
