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
    """What the trial found."""

    most_tokens: int  # for which the CPU is kept
    account: str


class _Step:
    """Every layer once, on tensors that stay where they are."""

    def __init__(self, layers: Sequence[tuple[Fill, Shape]], tokens: int, device: torch.device) -> None:
        self.layers = layers
        self.tokens = tokens
        self.sampler = Sampler(device, tokens)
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
    """Try the CPU beside copying, and leave the mailbox taking the token counts that it won."""
    try:
        with mailbox.on_trial():
            outcome = _race(pool, mailbox, layers, timed)
    except Exception as error:
        outcome = Outcome(0, f"its trial failed ({type(error).__name__}: {error})")
    mailbox.most_tokens = outcome.most_tokens
    pool.clear()
    return outcome


def _race(pool: Pool, mailbox: Mailbox, layers: Sequence[tuple[Fill, Shape]], timed: bool) -> Outcome:
    kept = 0
    accounts = []
    for tokens in (1, 2, MOST_TOKENS) if timed else (MOST_TOKENS,):
        step = _Step(layers, tokens, pool.device)
        mailbox.most_tokens = 0
        copying = capture([step], pool.device)
        mailbox.most_tokens = MOST_TOKENS
        computing = capture([step], pool.device)
        pool.clear()

        computing_seconds = []
        copying_seconds = []
        for _ in range(TIMED_STEPS if timed else CHECKED_STEPS):
            mailbox.most_tokens = MOST_TOKENS  # where nothing is captured, a replay runs the calls again
            mailbox.wake()
            computing_seconds.append(step.seconds_on_new_inputs(computing))
            if mailbox.has_failed:
                return Outcome(0, "the card got no answer from the CPU")
            actual = [each.clone() for each in step.outputs]

            mailbox.most_tokens = 0
            copying()
            error = max(map(row_error, actual, step.outputs))
            if error > tolerance(actual[0].dtype):
                return Outcome(0, f"the CPU's result is wrong at {tokens} tokens (error {error:.3g})")
            if timed:
                copying_seconds.append(step.seconds_on_new_inputs(copying))

        if not timed:
            return Outcome(tokens, "checked, and not timed")
        ours = 1e3 * statistics.median(computing_seconds)
        theirs = 1e3 * statistics.median(copying_seconds)
        accounts.append(f"{ours:.1f} ms against {theirs:.1f} by copying, at {tokens} tokens")
        if ours >= theirs:
            break
        kept = tokens
    return Outcome(kept, "; ".join(accounts))
