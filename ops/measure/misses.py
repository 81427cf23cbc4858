"""Misses on the CPU beside copying them: is the result right in a replayed graph, and is it faster?"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..checks import DTYPES
from ..offload import Pool
from ..offload.mailbox import Mailbox
from ..offload.protocol import MOST_TOKENS
from ..spec import Shape
from .compare import row_error, tolerance
from .samples import Sampler
from .timing import capture, synchronize

TIMED_STEPS, CHECKED_STEPS = 5, 2
Fill = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], object]


class Outcome(NamedTuple):
    most_tokens: int  # for which the CPU is kept
    account: str


class _Step:
    """Every layer once, on tensors that stay where they are."""

    def __init__(self, layers: Sequence[tuple[Fill, Shape]], tokens: int, device: torch.device) -> None:
        self.layers, self.tokens, self.sampler = layers, tokens, Sampler(device, tokens)
        self.inputs = [self._drawn(shape) for _, shape in layers]
        self.outputs = [torch.empty_like(x) for x, *_ in self.inputs]

    def _drawn(self, shape: Shape) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        weights, ids = self.sampler.logits(self.tokens, shape.id_count).softmax(1).topk(shape.top_k)
        return self.sampler.normal(self.tokens, shape.hidden, dtype=DTYPES[shape.dtype]), weights, ids.int()

    def __call__(self) -> None:
        for (fill, _), given, out in zip(self.layers, self.inputs, self.outputs, strict=True):
            fill(*given, out)

    def seconds_on_new_inputs(self, replay: Callable[[], object]) -> float:
        for (_, shape), given in zip(self.layers, self.inputs, strict=True):
            torch._foreach_copy_(given, self._drawn(shape))
        synchronize(self.sampler.device)
        start = time.perf_counter()
        replay()
        synchronize(self.sampler.device)
        return time.perf_counter() - start


@torch.no_grad()
def race(pool: Pool, mailbox: Mailbox, layers: Sequence[tuple[Fill, Shape]], timed: bool) -> Outcome:
    """Leaves the mailbox taking the token counts that it won."""
    mailbox.fails_the_step = False
    try:
        outcome = _race(pool, mailbox, layers, timed)
    except Exception as error:
        outcome = Outcome(0, f"its trial failed ({type(error).__name__}: {error})")
    mailbox.most_tokens, mailbox.fails_the_step = outcome.most_tokens, True
    pool.clear()
    return outcome


def _race(pool: Pool, mailbox: Mailbox, layers: Sequence[tuple[Fill, Shape]], timed: bool) -> Outcome:
    kept, accounts = 0, []
    for tokens in (1, 2, MOST_TOKENS) if timed else (MOST_TOKENS,):
        step, replays, times = _Step(layers, tokens, pool.device), [], []
        for mailbox.most_tokens in (0, MOST_TOKENS):
            replays.append(capture([step], pool.device))
        copying, computing = replays
        pool.clear()
        for _ in range(TIMED_STEPS if timed else CHECKED_STEPS):
            mailbox.most_tokens = MOST_TOKENS  # where nothing is captured, a replay runs the calls again
            on_cpu, actual = step.seconds_on_new_inputs(computing), [each.clone() for each in step.outputs]
            if mailbox.has_failed:
                return Outcome(0, "the card got no answer from the CPU")
            mailbox.most_tokens = 0
            copying()
            if (error := max(map(row_error, actual, step.outputs))) > tolerance(actual[0].dtype):
                return Outcome(0, f"the CPU's result is wrong at {tokens} tokens (error {error:.3g})")
            times.append((on_cpu, step.seconds_on_new_inputs(copying) if timed else 0))
        if not timed:
            return Outcome(tokens, "checked, and not timed")
        ours, theirs = (1e3 * statistics.median(each) for each in zip(*times, strict=True))
        accounts.append(f"{ours:.1f} ms against {theirs:.1f} by copying, at {tokens} tokens")
        if ours >= theirs:
            break
        kept = tokens
    return Outcome(kept, "; ".join(accounts))
