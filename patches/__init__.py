"""Every change that the plugin makes to vLLM, one record each. Nothing here is public."""

import sys
from collections.abc import Iterable
from importlib import metadata

from packaging.version import Version

from .. import settings
from . import gguf, host, late, metrics, runner, scoped, startup, weights, worker

OLDEST = "0.30"
FIRST_UNTESTED = "0.37"
SUPPORTED = f">={OLDEST},<{FIRST_UNTESTED}"
# By the feature that is off if vLLM has moved what the group needs.
GROUPS = {
    "loading": startup.LOADER,
    "the settings' names": startup.SETTINGS,
    "--plugins": startup.FLAG,
    "early refusals": startup.CONFIG,
    "reports": startup.REPORT,
    "noticing sleep mode": startup.WORKER,
    "layers": runner.LAYERS,
    "transformers' layers": runner.TRANSFORMERS,
    "gpt-oss": runner.GPT_OSS,
    "asymmetric GPTQ": weights.GPTQ,
    "tensors' names": weights.NAMES,
    "the check of widths": weights.WIDTHS,
    "reloading GGUF": worker.GGUF_RELOADS,
    "updates": worker.UPDATES,
    "sleep": worker.SLEEP,
    "metrics": metrics.PATCHES,
    "timing in sleep mode": late.SLEEP,
    "gaudi": late.GAUDI,
    "gguf": gguf.PATCHES,
    "host": host.ROUTERS,
    **host.IN_WORKERS,
    "loading some formats that vLLM refuses": scoped.NO_KERNEL,
    "AWQ and GPTQ without Marlin": scoped.NOT_MARLIN,
    "asymmetric GPTQ's dense layers": scoped.NO_LINEAR_KERNEL,
    "own workspace": scoped.OWN_WORKSPACE,
}
EVERYWHERE = ("the settings' names", "--plugins", "early refusals", "reports", "noticing sleep mode")
BEFORE_CONFIGS = ("asymmetric GPTQ", "tensors' names", "the check of widths")  # where the plugin acts
IN_WORKERS = ("reloading GGUF", "updates", "sleep")  # a later one surrounds an earlier
WITH_LAYERS = ("transformers' layers", "gpt-oss", *(name for name, group in GROUPS.items() if group.scoped))

_warned: set[str] = set()


def apply(groups: Iterable[str]) -> str | None:
    """Apply all of the groups' patches, or none of them and say why. Scoped ones are only probed."""
    problem = _version_problem()
    if problem:
        return problem
    needed = [GROUPS[name] for name in groups if GROUPS[name].is_needed()]
    wanted = [(patch, group.scoped) for group in needed for patch in group if not patch.applied]
    for patch, _ in wanted:
        problem = patch.problem
        if problem:
            return f"{problem}; install a vLLM release, {SUPPORTED}, or a newer plugin"
    for patch, is_scoped in wanted:
        if not is_scoped:
            patch.apply()
    return None


def apply_each(groups: Iterable[str]) -> None:
    """Apply each group that fits. One that does not costs its own feature, with one warning."""
    for name in groups:
        problem = apply([name])
        if problem and name not in _warned:
            _warned.add(name)
            settings.logger.warning("moe plugin: going on without %s: %s", name, problem)


def apply_for_loading(also: Iterable[str] = ()) -> str | None:
    """Apply what a model's layers need, just before they are built, or say why the plugin cannot act.

    Any sooner, vLLM would refuse the registration of another plugin that loads after ours.
    """
    in_worker = IN_WORKERS if "vllm.v1.worker.gpu_worker" in sys.modules else ()
    problem = apply(["layers", *in_worker, *also])
    if problem is None:
        apply_each([*BEFORE_CONFIGS, *WITH_LAYERS])
    return problem


def _version_problem() -> str:
    # Vendor builds carry suffixes such as .dev3+rocm700.
    version = Version(Version(metadata.version("vllm")).base_version)
    # A build from a checkout with no tags calls itself 0.1.dev, so only the probes can tell.
    if Version("0.1.1") < version < Version(OLDEST):
        return f"vLLM is {version}, and this release supports {SUPPORTED}; upgrade vLLM"
    if version >= Version(FIRST_UNTESTED) and not settings.is_asked_for():
        return (
            f"vLLM is {version}, and this release was tested with {SUPPORTED}; upgrade the plugin, "
            f"or try it as it is with --plugins moe or {settings.BACKEND}"
        )
    return ""


def undo(groups: Iterable[str]) -> None:
    for group in reversed(list(groups)):  # two groups may wrap one target
        for patch in reversed(GROUPS[group]):
            patch.undo()


def manual_page() -> str:
    """Write docs/developers/patches.md."""
    lines = [
        "# Patches\n",
        "Every change that the plugin makes to vLLM's classes and modules. `make docs` writes this page from",
        "the records in `patches/`. Each table is one feature: if a target has moved, that feature is off,",
        "with a warning. The registered subclasses do the rest, each on its own layer, method, router and",
        "block.",
    ]
    for records in GROUPS.values():
        lines += [f"\n## {records.when}\n", "| Target | Reason | Can go when |", "|---|---|---|"]
        lines += [
            f"| `{each.target.partition(':')[2]}` | {each.reason} | {each.remove_when} |" for each in records
        ]
    return "\n".join(lines) + "\n"
