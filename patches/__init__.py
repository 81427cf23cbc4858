"""Every change that the plugin makes to vLLM, one record each. Nothing here is public."""

from collections.abc import Iterable
from importlib import metadata

from packaging.version import Version

from .. import settings
from . import gguf, host, late, metrics, runner, scoped, startup, weights, worker
from .record import MovedSeam

OLDEST, FIRST_UNTESTED = "0.30", "0.37"
SUPPORTED = f">={OLDEST},<{FIRST_UNTESTED}"
GROUPS = {
    "startup": startup.PATCHES,
    "runner": runner.PATCHES,
    "weights": weights.PATCHES,
    "worker": worker.PATCHES,
    "metrics": metrics.PATCHES,
    "sleep": late.SLEEP,
    "gaudi": late.GAUDI,
    "gguf": gguf.PATCHES,
    "host": host.PATCHES,
    "no kernel": scoped.NO_KERNEL,
    "not marlin": scoped.NOT_MARLIN,
    "no linear kernel": scoped.NO_LINEAR_KERNEL,
    "own workspace": scoped.OWN_WORKSPACE,
    "on objects": scoped.ON_OBJECTS,
}
# The runner waits until then, since vLLM would refuse another plugin's registration after ours.
LOADING = ("runner", "weights", *(name for name, group in GROUPS.items() if group.scoped))


def apply(groups: Iterable[str]) -> str | None:
    """Apply all of the groups' patches, or none of them and say why. Scoped ones are only probed."""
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
    wanted = [(patch, GROUPS[name].scoped) for name in groups for patch in GROUPS[name] if not patch.applied]
    try:
        for patch, _ in wanted:
            patch.check()
    except MovedSeam as error:
        return f"{error}; install a vLLM release, {SUPPORTED}, or a newer plugin"
    for patch, is_scoped in wanted:
        if not is_scoped:
            patch.apply()
    return None


def undo(groups: Iterable[str]) -> None:
    for group in reversed(list(groups)):  # two groups may wrap one target
        for patch in reversed(GROUPS[group]):
            patch.undo()


def manual_page() -> str:
    """docs/patches.md."""
    lines = [
        "# Patches\n",
        "Every change that the plugin makes to vLLM. `make docs` writes this page from the records in",
        f"`patches/`. They fit vLLM `{SUPPORTED}`. If a target has moved, none of its table is applied.",
    ]
    for records in GROUPS.values():
        lines += [f"\n## {records.when}\n", "| Target | Reason | Can go when |", "|---|---|---|"]
        lines += [
            f"| `{each.target.partition(':')[2]}` | {each.reason} | {each.remove_when} |" for each in records
        ]
    return "\n".join(lines) + "\n"
