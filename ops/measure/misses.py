"""Race the CPU's computing of a pool's misses against copying them to the card."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from ..checks import DTYPES
from ..offload import Pool
from ..offload.mailbox import Mailbox
from ..offload.protocol import MOST_TOKENS
from ..spec import Shape
from .compare import row_error, tolerance
from .contest import Clock, Entrant, contest
from .samples import Sampler
from .timing import capture, synchronize

CHECKED_STEPS = 2
SHIFTS = 251  # steps before the routes come round again
COMPUTING = "computing"
COPYING = "copying"
# From tokens, routing weights and ids, into an output.
RunInto = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], object]
PooledLayers = Sequence[tuple[RunInto, Shape]]


class MissesVerdict(NamedTuple):
    """The most tokens for which the CPU computes the misses, and the figures or the fault behind that."""

    most_tokens: int
    account: str


class _Step:
    """Every layer once, on tensors that stay where they are, so that a graph can hold it."""

    def __init__(self, layers: PooledLayers, mailbox: Mailbox, tokens: int, device: torch.device) -> None:
        self.layers = layers
        self.mailbox = mailbox
        self.tokens = tokens
        self.sampler = Sampler(device, tokens)
        self.inputs = [self._drawn(shape) for _, shape in layers]
        self.outputs = [torch.empty_like(x) for x, *_ in self.inputs]
        self.shifts = self.sampler.normal(SHIFTS).argsort().int()

    def _drawn(self, shape: Shape) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        weights, ids = self.sampler.logits(self.tokens, shape.id_count).softmax(1).topk(shape.top_k)
        return self.sampler.normal(self.tokens, shape.hidden, dtype=DTYPES[shape.dtype]), weights, ids.int()

    def run(self, way: str) -> None:
        self.mailbox.most_tokens = MOST_TOKENS if way == COMPUTING else 0
        for (run_into, _), inputs, out in zip(self.layers, self.inputs, self.outputs, strict=True):
            run_into(*inputs, out)

    def run_on_other_experts(self, way: str) -> None:
        """Shift the routes on the device first. The same routes again would all hit."""
        self.shifts.copy_(self.shifts.roll(1))
        for (_, shape), (_, _, ids) in zip(self.layers, self.inputs, strict=True):
            ids.add_(self.shifts[0]).remainder_(shape.id_count)
        self.run(way)

    def why_wrong(self) -> str:
        """Compare the CPU's results with the copies', in a graph that is replayed on new inputs."""
        device = self.sampler.device
        computing = capture([lambda: self.run(COMPUTING)], device)
        for _ in range(CHECKED_STEPS):
            for (_, shape), inputs in zip(self.layers, self.inputs, strict=True):
                torch._foreach_copy_(inputs, self._drawn(shape))
            self.mailbox.wake()
            computing()
            synchronize(device)
            if self.mailbox.has_failed:
                return "the card got no answer from the CPU"
            actual = [each.clone() for each in self.outputs]
            self.run(COPYING)
            error = max(map(row_error, actual, self.outputs))
            if error > tolerance(actual[0].dtype):
                return f"the CPU's result is wrong at {self.tokens} tokens (error {error:.3g})"
        return ""


@torch.no_grad()
def race(pool: Pool, mailbox: Mailbox, layers: PooledLayers, timed: bool) -> MissesVerdict:
    """Try the CPU beside copying, and leave the mailbox taking the token counts that it won."""
    kept = 0
    accounts = []
    for tokens in (1, 2, MOST_TOKENS) if timed else (MOST_TOKENS,):
        with _on_trial(pool, mailbox):
            step = _Step(layers, mailbox, tokens, pool.device)
            computing = Entrant(COMPUTING, step.why_wrong, _calls_of(step, COMPUTING))
            copying = Entrant(COPYING, lambda: "", _calls_of(step, COPYING), is_rival=True)
            standings = contest([computing, copying], Clock(pool.device) if timed else None)
        fault = next(iter(standings.faults.values()), standings.not_timed)
        if fault is not None:
            kept = 0
            accounts = [f"its trial failed ({fault.reason})" if fault.error else fault.reason]
            break
        if timed:
            ours, theirs = (standings.timings[each].median_us / 1e3 for each in (computing, copying))
            accounts.append(f"{ours:.1f} ms against {theirs:.1f} by copying, at {tokens} tokens")
        if standings.ranked[0] is not computing:
            break
        kept = tokens
    mailbox.most_tokens = kept
    return MissesVerdict(kept, "; ".join(accounts) or "checked, and not timed")


def _calls_of(step: _Step, way: str) -> Callable[[], list[Callable[[], None]]]:
    return lambda: [lambda: step.run_on_other_experts(way)]


@contextlib.contextmanager
def _on_trial(pool: Pool, mailbox: Mailbox) -> Iterator[None]:
    """Start from an empty pool, and leave one."""
    pool.clear()
    with mailbox.on_trial():
        yield
    pool.clear()
