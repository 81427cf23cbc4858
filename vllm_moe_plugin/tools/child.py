"""The process that builds a model. This module is imported there before Triton or vLLM may be."""

import atexit
import contextlib
import gc
import importlib
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

from .. import patches
from . import described_card

LARGE_CARD = 192 << 30


@contextlib.contextmanager
def started(arch: str, card_bytes: int, aiter: bool) -> Iterator[ProcessPoolExecutor]:
    """Start a process in which vLLM believes that it has this card."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as process:
        process.submit(start, folder, arch, card_bytes, aiter).result()
        yield process


def start(folder: str, arch: str, card_bytes: int, aiter: bool) -> None:
    """Make this process that one. It works in `folder`, and prints nothing."""
    os.chdir(folder)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_ROCM_USE_AITER=str(int(aiter)),
    )
    # Taking thousands of modules apart would take seconds. This runs after every later handler.
    atexit.register(os._exit, 0)
    # Importing makes little garbage, and looking for it would take a third of the time.
    gc.disable()
    try:
        described_card.install(arch, card_bytes or LARGE_CARD, multiprocessors=64)
        from . import weightless

        weightless.prepare()
    except Exception as error:
        raise ValueError(f"vLLM cannot start here ({error!r}); mend its installation") from None
    problem = patches.apply_for_loading()
    if problem:
        raise ValueError(f"the plugin cannot act: {problem}")
    gc.freeze()
    gc.enable()


def call(function: str, question: object) -> object:
    """Call `module:name` here. It goes by name, since its module imports vLLM and the parent must not."""
    module, _, name = function.partition(":")
    return getattr(importlib.import_module(module, __package__), name)(question)
