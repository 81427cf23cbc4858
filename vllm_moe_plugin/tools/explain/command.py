"""Ask the question, and print the answer: first whether it fits and the command, then the reasons."""

import argparse
from collections import Counter
from typing import cast

from ... import settings
from ...plan.memory import gib
from ...settings import printable
from ..config import absolute
from ..layers import Model, ask
from ..output import print_json, print_table
from ..question import ServingOptions
from .card import AskedCard, card_of, serving_on
from .fit import Fit, FitKind
from .memory import memory_of, memory_rows
from .plans import TILE_HEADER, LayerPlan, plan_of, tile_row
from .serve_command import serve_command

TOKENS = (1, 16, 64, 512, 4096)  # that the JSON has kernels for, unless others are asked for
NEED_A_MODEL = [name for name in ServingOptions._fields if name != "max_model_len"]
NO_PARSERS = (
    "No parser of tool calls is chosen: the model has no chat template with tools that explain knows."
)
PATHS = {
    FitKind.WHOLE: "fast path",
    FitKind.OFFLOADED: "fast path, offloaded",
    FitKind.TOO_LARGE: "does not fit",
    FitKind.REFUSED: "refused",
}


def run(options: argparse.Namespace) -> int:
    """Work out how the model would be served on the card, print that, and return the exit status."""
    card = card_of(options)
    model = Model(options.model, options)
    serving = serving_on(card, options)
    fit = _fit_of(model, card, serving)
    memory = memory_of(fit, card, model.tp * model.dp)
    answer = _answer(model, card, fit)
    command = serve_command(model, card, serving, fit)
    plans = [
        (count, plan_of(layer, card.platform, _path(fit))) for layer, count in Counter(fit.layers).items()
    ]
    if options.json:
        report = {
            "model": options.model,
            "device": card.platform.profile.name,
            "answer": answer,
            "command": command,
            "needs": card.platform.needs,
            "memory": memory,
            "layers": [{"count": count, **plan.as_json(options.tokens or TOKENS)} for count, plan in plans],
        }
        print_json(report)
        return 0

    print(printable(answer), end="\n\n")
    if command:
        print(printable(command), end="\n\n")
    if command and not fit.parser_flags:
        print(NO_PARSERS, end="\n\n")
    if memory:
        print_table("Memory", ("", ""), memory_rows(memory, fit, card))
    for count, plan in plans:
        what = f"{count} MoE layers" if model.source else "one layer of this shape"
        _print_layer(f"On {card.platform.profile.name}: {what}", plan, card, options.tokens)
    return 0


def _fit_of(model: Model, card: AskedCard, serving: ServingOptions) -> Fit:
    """Find how the model fits, in a child process. One layer's shape has no size to fit."""
    options = model.options
    if not model.source:
        for name in NEED_A_MODEL:
            if getattr(options, name) is not None:
                flag = f"--{name.replace('_', '-')}"
                raise ValueError(
                    f"{flag} needs a whole model, and {model.name} is one layer's shape; drop it"
                )
        return Fit(FitKind.UNSIZED, model.layers(card.platform, options.format))

    draft = serving.speculative_config
    if draft and isinstance(draft.get("model"), str):  # the child works in another folder
        serving = serving._replace(speculative_config=draft | {"model": absolute(str(draft["model"]))})
    question = model.question(card.platform, options.format)._replace(
        serving=serving,
        # With --format, the other weights' format is not known, so neither is the memory.
        card_bytes=0 if options.format else card.memory,
        host_bytes=options.host_memory << 30,
        shares_memory=card.shares_memory,
    )
    fit = cast(Fit, ask(".explain.fitting:fit_of", question))
    return fit._replace(layers=model.converted(fit.layers, card.platform, options.format))


def _path(fit: Fit) -> str:
    """Return what the report calls the layers that the plugin would run."""
    if fit.outcome is FitKind.UNSIZED:
        return PATHS[FitKind.WHOLE if settings.resident() in (1, "auto") else FitKind.OFFLOADED]
    return PATHS[fit.outcome]


def _answer(model: Model, card: AskedCard, fit: Fit) -> str:
    """Say in a sentence or two whether the model fits."""
    ranks = model.tp * model.dp
    cards = f"{ranks} x {card.name}" if ranks > 1 else card.name
    context = f"{fit.context:,} tokens of context"
    if not model.source:
        return f"{model.name} is the shape of one layer. To learn whether a model fits, name the model."
    if fit.refusal:
        return f"{model.name} would not start on {cards}: {fit.refusal}."
    if fit.budget is None:
        way_out = "drop --format" if model.options.format else "pass --memory"
        return f"Whether {model.name} fits {cards} is not known, since a size is not; {way_out}."
    if fit.outcome is FitKind.WHOLE:
        return f"{model.name} fits {cards}, with {context}."
    if fit.offloading:
        host = gib(ranks * fit.offloading.budget.pooled)
        return (
            f"{model.name} runs on {cards} with its experts offloaded, and {context}. They take {host} of "
            f"host memory, and the card holds {fit.offloading.share:.1%} of them."
        )
    if settings.resident() not in (1, "auto"):
        share = f"{settings.RESIDENT}={settings.resident()}"
        return f"{model.name} would not start on {cards} with {share}: {fit.obstacle}."
    way_out = "Use more ranks or a smaller format"
    if fit.longest_context:
        way_out = f"It fits with --max-model-len {fit.longest_context}"
    no_offloading = f"Offloading cannot help: {fit.obstacle}"
    return f"{model.name} does not fit {cards} with {context}. {way_out}. {no_offloading}."


def _print_layer(title: str, plan: LayerPlan, card: AskedCard, token_counts: list[int] | None) -> None:
    facts = plan.facts | {"needs": card.platform.needs}
    print_table(title, ("", ""), [(name, fact) for name, fact in facts.items() if fact])
    if token_counts and plan.plan:
        rows = [tile_row(plan.plan, tokens) for tokens in token_counts]
        print_table("Tiles are BLOCK_M x BLOCK_N x BLOCK_K, warps, stages.", TILE_HEADER, rows)
