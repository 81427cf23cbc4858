"""Every change that the plugin makes to vLLM, one record each. Nothing here is public."""

from collections.abc import Iterable
from importlib import metadata

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from . import _gguf, _host, _runner, _startup
from ._record import MovedSeam, Patch

_SUPPORTED = ">=0.30,<0.36"
_GROUPS: dict[str, list[Patch]] = {
    "startup": _startup.PATCHES,
    "runner": _runner.PATCHES,
    "gguf": _gguf.PATCHES,
    "host": _host.PATCHES,
}
_WHEN = {
    "startup": "On every platform",
    "runner": "Where the plugin acts",
    "gguf": "Where it acts beside vllm-gguf-plugin",
    "host": "On the host platform",
}


def _apply(groups: Iterable[str]) -> str | None:
    """Apply all of the groups' patches, or none of them and say why."""
    # Vendor builds carry suffixes such as .dev3+rocm700.
    version = Version(metadata.version("vllm")).base_version
    if version not in SpecifierSet(_SUPPORTED):
        return f"vLLM is {version}, and this release supports {_SUPPORTED}; upgrade one of the two"
    wanted = [patch for group in groups for patch in _GROUPS[group] if not patch.applied]
    try:
        for patch in wanted:
            patch.check()
    except MovedSeam as error:
        return f"{error}; install a vLLM release, {_SUPPORTED}, or a newer plugin"
    for patch in wanted:
        patch.apply()
    return None


def _undo(groups: Iterable[str]) -> None:
    for group in groups:
        for patch in reversed(_GROUPS[group]):
            patch.undo()


def _manual_page() -> str:
    """docs/patches.md."""
    lines = [
        "# Patches\n",
        "Every change that the plugin makes to vLLM. `make docs` writes this page from the records in",
        f"`patches/`. They fit vLLM `{_SUPPORTED}`. If any seam has moved, none is applied.",
    ]
    for group, records in _GROUPS.items():
        lines += [f"\n## {_WHEN[group]}\n", "| Target | Reason | Can go when |", "|---|---|---|"]
        lines += [
            f"| `{each.target.partition(':')[2]}` | {each.reason} | {each.remove_when} |" for each in records
        ]
    return "\n".join(lines) + "\n"
