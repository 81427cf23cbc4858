"""The versions that a result depends on."""

import contextlib
import functools
from importlib import metadata

DISTRIBUTIONS = (
    "vllm-moe-plugin",
    "vllm",
    "transformers",
    "vllm-gaudi",
    "habana-torch-plugin",
    "neural-compressor-pt",
    "vllm-gguf-plugin",
    "amd-aiter",
)


@functools.cache
def versions() -> dict[str, str]:
    """Return the versions of torch, Triton and the other packages that matter, where they are installed."""
    import torch

    found = {"torch": str(torch.__version__), "rocm": torch.version.hip, "cuda": torch.version.cuda}
    with contextlib.suppress(ImportError):
        import triton  # vendors ship it under several distribution names

        found["triton"] = triton.__version__
    for name in DISTRIBUTIONS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return {name: version for name, version in found.items() if version}
