"""The pool's hit rate on pretrained Granite's real routes, beside LRU and Belady's bound.

python -m tests.benchmarks.hit_rate [PICTURE]. It exits with 1 if a rate is under its floor.
"""

import argparse
import inspect
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

from vllm_moe_plugin.ops.offload import policy

GRANITE, EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct", 32
TOKENS, TURN = 1536, 192
SHARES, HELD_TO_THE_FLOOR, FLOOR = (0.125, 0.25, 0.375, 0.5, 0.75), (0.375, 0.5), 0.78


def real_routes():
    """[tokens, layers, k] for each text."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(GRANITE, dtype="float32"),
        AutoTokenizer.from_pretrained(GRANITE),
    )
    chosen = []
    for layer in model.model.layers:
        layer.block_sparse_moe.experts.register_forward_pre_hook(lambda _, given: chosen.append(given[1]))
    licence = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
    prose, code = (
        torch.tensor(tokenizer.encode(text)[:TOKENS])
        for text in (licence, inspect.getsource(argparse)[3000:])
    )
    switching = torch.stack([prose.view(-1, TURN), code.view(-1, TURN)], 1).flatten()[:TOKENS]
    for name, tokens in dict(prose=prose, code=code, switching=switching).items():
        chosen.clear()
        with torch.no_grad():
            model.model(tokens[None])
        yield name, torch.stack(chosen, 1)


def ours(needs, slots, admit=policy.Admit.EVERY_MISS):
    state, hits = policy.State.empty(needs.shape[1], EXPERTS, slots, torch.device("cpu")), []
    for step in needs:
        for layer, needed in enumerate(step):
            policy.plan(state, layer, needed.nonzero()[:, 0], admit=admit, prefetched=False)
        hits.append(int(state.counts[0]))
    return torch.tensor([0, *hits]).diff()


def keeping(needs, slots, worth):
    """Admits every miss, and then keeps the experts whose last use had the highest `worth`."""
    held, hits = torch.full(needs.shape[1:], -torch.inf), torch.zeros(len(needs))
    for step, layers in enumerate(needs):
        for layer, needed in enumerate(layers):
            hits[step] += held[layer, needed].isfinite().sum()
            held[layer, needed] = torch.inf
            held.view(-1)[held.view(-1).topk(held.numel() - slots, largest=False).indices] = -torch.inf
            held[layer, needed] = worth[step, layer, needed]
    return hits


def rates(routes, batch, share):
    """A batch is that many parts of the text, side by side. The first eighth of the steps warms the pool."""
    needs = torch.zeros(*routes.shape[:2], EXPERTS, dtype=torch.bool).scatter_(2, routes, True)
    needs = needs.unflatten(0, (batch, -1)).any(0)
    (steps, layers, _), slots = needs.shape, round(share * needs[0].numel())
    now = torch.arange(steps * layers, dtype=torch.float32).view(steps, layers, 1).expand_as(needs)
    uses = torch.cat([torch.where(needs, now, 1e9)[1:], torch.full_like(now[:1], 1e9)])
    next_use = uses.flip(0).cummin(0).values.flip(0)
    found = dict(
        plugin=ours(needs, slots), LRU=keeping(needs, slots, now), Belady=keeping(needs, slots, -next_use)
    )
    found["misses on the CPU"] = ours(needs, slots, policy.Admit.ONE)
    return {name: float(hits[steps // 8 :].sum() / needs[steps // 8 :].sum()) for name, hits in found.items()}


if __name__ == "__main__":
    figure, failed = Figure((12, 7), layout="constrained"), False
    for (text, routes), column in zip(
        real_routes(), figure.subplots(2, 3, sharex=True, sharey=True).T, strict=True
    ):
        for batch, axes in zip((1, 4), column, strict=True):
            found = [rates(routes, batch, share) for share in SHARES]
            for share, each in zip(SHARES, found, strict=True):
                of_bound, said = (
                    each["plugin"] / each["Belady"],
                    ", ".join(f"{name} {rate:.1%}" for name, rate in each.items()),
                )
                print(
                    f"{text}, batch {batch}, {share:.1%} resident: {said}; {of_bound:.0%} of Belady's",
                    flush=True,
                )
                failed |= share in HELD_TO_THE_FLOOR and (of_bound < FLOOR or each["plugin"] < each["LRU"])
            for name in found[0]:
                axes.plot(SHARES, [each[name] for each in found], marker=".", label=name)
            axes.set(title=f"{text}, batch of {batch}", xlabel="resident share", ylabel="hit rate")
    axes.legend()
    figure.savefig(sys.argv[1] if sys.argv[1:] else "hit-rate.png")
    sys.exit(failed)
