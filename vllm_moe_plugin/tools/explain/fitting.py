"""In the child process: find how a model fits its card, by the rules that serving follows."""

import bisect
from unittest import mock

from ... import settings
from ...integrations.vllm.loading.budget import CardMemory, Sized, budget_of, runners_of
from ...integrations.vllm.loading.room import Refusal, check_host_memory, share_of, split
from ...plan.memory import Budget
from ..inspect_model import BuiltModel, Engine, has_fixed_share, inspect
from ..question import Question
from .fit import Fit, FitKind, Offloading
from .parsers import parser_flags

SHORT_CONTEXT = 8192  # with less room than this, offloading is the better way
CONTEXT_STEP = 1024
LARGEST_SHARE = 0.999  # 1 would turn offloading off


def fit_of(question: Question) -> Fit:
    """Say how a model fits. Raises ValueError."""

    def job(engine: Engine) -> Fit:
        return _fit(engine)._replace(text_only=engine.question.text_only, parser_flags=parser_flags(engine))

    return inspect(question, job)


class Measured:
    """This is one build of a model, with its draft, which can be sized for any context."""

    def __init__(self, engine: Engine, draft: Sized | None, offloaded: bool) -> None:
        self.engine = engine
        self.draft = draft
        self.build = BuiltModel(engine, offloaded)

    def budget(self, context: int) -> Budget:
        """Return what one rank needs of the card's memory, with this many tokens of context."""
        config = self.engine.config
        card_bytes = self.engine.question.card_bytes
        card = CardMemory(card_bytes, available=card_bytes)
        # The model was built eagerly to save time, but the server will capture graphs.
        with mock.patch.multiple(config.model_config, max_model_len=context, enforce_eager=False):
            return budget_of(self.build.target, self.draft, config, card, self.build.expert_bytes)

    def longest_context(self) -> int:
        """Return the longest context that fits with every expert on the card, or 0."""
        limit = self.engine.config.model_config.max_model_len
        contexts = [*range(CONTEXT_STEP, limit, CONTEXT_STEP), limit]
        fitting = bisect.bisect(contexts, False, key=lambda tokens: not self.budget(tokens).fits)
        return contexts[fitting - 1] if fitting else 0


def _fit(engine: Engine) -> Fit:
    """Try the model whole on the card, and then offloaded, unless the settings fix the share."""
    question = engine.question
    draft = engine.draft()
    first = Measured(engine, draft, offloaded=has_fixed_share())
    layers = first.build.layers
    if not (question.card_bytes and layers):
        return Fit(FitKind.UNSIZED, layers)
    asked_context = question.serving.max_model_len
    wanted = asked_context or min(engine.config.model_config.max_model_len, SHORT_CONTEXT)
    if has_fixed_share():
        return _at_the_fixed_share(first, wanted)

    longest = first.longest_context()
    whole = Fit(FitKind.WHOLE, layers, first.budget(longest or wanted), longest, longest)
    if longest >= wanted:
        return whole
    too_large = Fit(FitKind.TOO_LARGE, layers, first.budget(wanted), wanted, longest)
    try:
        if question.shares_memory and not question.host_bytes:
            raise Refusal("this GPU's memory is the host's")
        pooled = Measured(engine, draft, offloaded=True)
        offloading = _offloading(pooled, wanted, "auto")
    except Refusal as refusal:
        if longest and not asked_context:  # a short context is better than none
            return whole
        return too_large._replace(obstacle=refusal.reason)
    return too_large._replace(outcome=FitKind.OFFLOADED, layers=pooled.build.layers, offloading=offloading)


def _at_the_fixed_share(pooled: Measured, context: int) -> Fit:
    share = float(settings.resident())
    budget = pooled.budget(context)
    fit = Fit(FitKind.OFFLOADED, pooled.build.layers, budget, context)
    try:
        return fit._replace(offloading=_offloading(pooled, context, share))
    except Refusal as refusal:
        outcome = FitKind.TOO_LARGE if share > budget.share else FitKind.REFUSED
        return fit._replace(outcome=outcome, obstacle=refusal.reason)


def _offloading(pooled: Measured, context: int, setting: float | str) -> Offloading:
    """Decide the share of the experts that the card holds, as a worker would. Raises Refusal."""
    question = pooled.engine.question
    runners = runners_of(pooled.build.target.model)
    ranks = question.tp * question.dp
    budget = pooled.budget(context)
    free = question.host_bytes or (budget.card if question.shares_memory else 0)
    if setting == "auto" and budget.fits:
        # It fits only without the padding of vLLM's kernels, which `auto` cannot foresee.
        setting = min(budget.share, LARGEST_SHARE)
    if setting == "auto" and free:
        budget = split(budget, runners, free, ranks, question.shares_memory)
    share = share_of(budget, runners, setting)
    if free:
        check_host_memory(ranks * budget.host_bytes(share, question.shares_memory), free, "the experts")
    return Offloading(budget, share, setting)
