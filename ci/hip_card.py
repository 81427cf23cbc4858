"""Send this process's launches to a HIP runtime, through Triton's own AMD driver and launcher.

torch need not be built for ROCm. A child process holds the runtime, and each list of launches takes its
tensors there and back. This process keeps Triton's interpreter, which vLLM's CPU mode needs for itself.
Triton finds the runtime as it always does, or by TRITON_LIBHIP_PATH.
"""

import contextlib
import ctypes
import importlib
import io
import multiprocessing
import os
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

import torch
import triton

from vllm_moe_plugin.ops.backends.triton import cards, launch, routing
from vllm_moe_plugin.ops.backends.triton.launch import Launch
from vllm_moe_plugin.ops.offload import handover
from vllm_moe_plugin.runners import Rocm

ALIGNMENT = 256  # kept between the two copies of a storage, since Triton compiles for what it sees
# HIP's numbers for the directions of a copy.
TO_DEVICE = 1
TO_HOST = 2


class Parcel(NamedTuple):
    """A parcel carries launches to the child. Tensors are pickled as places in `storages`."""

    launches: bytes
    storages: list[tuple[bytes, int]]  # each one's content, and its address modulo ALIGNMENT


class HipCard:
    """This is a card that a child process holds, and that runs this process's launches.

    With `interpreted`, the interpreter computes the values, as a stub runs nothing.
    """

    def __init__(self, interpreted: bool = False) -> None:
        self.interpreted = interpreted
        self.launched: Counter[str] = Counter()
        self.compiled: list[str] = []
        self._interpret = launch.run
        self._child = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            arch = self._child.submit(_open_runtime).result()
        self.profile = cards.PROFILES[arch]
        self.platform = Rocm(self.profile, torch.device("cpu"))

    def run(self, launches: Iterable[Launch], device: torch.device) -> None:
        """Stand in for `launch.run`."""
        launches = list(launches)
        self.launched.update(each.name for each in launches)
        self._send(launches, compile_only=False)
        if self.interpreted:
            self._interpret(launches, device)

    def _send(self, launches: Iterable[Launch], compile_only: bool = True) -> None:
        packer = _Packer()
        packer.dump([(each.kernel, each.grid, each.arguments) for each in launches])
        contents = [_bytes_of(storage).numpy().tobytes() for storage in packer.storages]
        offsets = [storage.data_ptr() % ALIGNMENT for storage in packer.storages]
        parcel = Parcel(packer.file.getvalue(), list(zip(contents, offsets, strict=True)))
        changed, compiled = self._child.submit(_receive, parcel, compile_only).result()
        self.compiled += compiled
        for index, content in changed.items():
            ctypes.memmove(packer.storages[index].data_ptr(), content, len(content))

    @contextlib.contextmanager
    def attached(self) -> Iterator["HipCard"]:
        """Make the plugin's Triton back end plan for this card, and launch on it."""
        clock = "cdna" if self.profile.family == "cdna" else "rdna"
        with (
            self._child,
            mock.patch.object(launch, "run", self.run),
            mock.patch.object(launch, "compile_all", self._send),
            mock.patch.object(cards, "profile_of", lambda device: self.profile),
            mock.patch.object(routing, "INTERPRETED", False),
            mock.patch.object(handover, "_clock", lambda: clock),
        ):
            yield self


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class _Packer(pickle.Pickler):
    """This pickles a kernel by its name, and a tensor by its place in a list of storages."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        self.storages: list[torch.UntypedStorage] = []
        super().__init__(self.file)

    def persistent_id(self, value: object) -> tuple[object, ...] | None:
        """Return the key for a kernel or a tensor, or None for a value that is pickled as usual."""
        if isinstance(value, triton.runtime.KernelInterface):
            return "kernel", value.fn.__module__, value.fn.__name__
        if not isinstance(value, torch.Tensor):
            return None
        storage = value.untyped_storage()
        addresses = [each.data_ptr() for each in self.storages]
        if storage.data_ptr() not in addresses:
            self.storages.append(storage)
            addresses.append(storage.data_ptr())
        view = value.storage_offset(), tuple(value.shape), value.stride()
        return "tensor", addresses.index(storage.data_ptr()), value.dtype, view


# The rest runs in the child.

_compiled: list[str] = []


class _Unpacker(pickle.Unpickler):
    def __init__(self, launches: bytes, storages: list[torch.UntypedStorage]) -> None:
        super().__init__(io.BytesIO(launches))
        self.storages = storages

    def persistent_load(self, key: tuple) -> object:
        if key[0] == "kernel":
            return getattr(importlib.import_module(key[1]), key[2])
        _, index, dtype, view = key
        return torch.empty(0, dtype=dtype).set_(self.storages[index], *view)


def _open_runtime() -> str:
    """Make Triton's AMD driver the active one, and return its card's architecture."""
    from triton.backends.amd.driver import HIPDriver

    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # CPU mode sets that, and HIP would obey it
        del os.environ["CUDA_VISIBLE_DEVICES"]
    driver = HIPDriver()
    # The driver would ask torch for these.
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    triton.runtime.driver.set_active(driver)
    # A hook also makes Triton describe each kernel's constants in JSON, as it does under vLLM's monitor.
    triton.knobs.runtime.jit_cache_hook = lambda fn, **_: _compiled.append(fn.name.rpartition(".")[2])
    return driver.get_current_target().arch


def _hip(function: str, *arguments: object) -> None:
    from triton.backends.amd.driver import _get_path_to_hip_runtime_dylib

    code = getattr(ctypes.CDLL(_get_path_to_hip_runtime_dylib()), function)(*arguments)
    if code:
        raise RuntimeError(f"{function} returned HIP's error {code}")


def _receive(parcel: Parcel, compile_only: bool) -> tuple[dict[int, bytes], list[str]]:
    """Run or compile a parcel's launches. Return the storages that changed, and the kernels that are new."""
    _compiled.clear()
    with contextlib.ExitStack() as stack:
        storages = [_on_device(content, offset, stack) for content, offset in parcel.storages]
        launches = [Launch(*each) for each in _Unpacker(parcel.launches, storages).load()]
        if compile_only:
            launch.compile_all(launches)
            return {}, _compiled
        for each in launches:
            each.kernel[each.grid](**each.arguments)
        _hip("hipDeviceSynchronize")
        changed = {}
        for index, (storage, (before, _)) in enumerate(zip(storages, parcel.storages, strict=True)):
            after = ctypes.create_string_buffer(len(before))
            _hip(
                "hipMemcpy", after, ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(len(before)), TO_HOST
            )
            if after.raw != before:
                changed[index] = after.raw
    return changed, _compiled


def _on_device(content: bytes, offset: int, stack: contextlib.ExitStack) -> torch.UntypedStorage:
    """Copy bytes to the card. torch takes the result for a CPU's storage, but only its address is used."""
    start = ctypes.c_void_p()
    _hip("hipMalloc", ctypes.byref(start), ctypes.c_size_t(len(content) + ALIGNMENT))
    stack.callback(_hip, "hipFree", start)
    address = (start.value or 0) + offset
    _hip("hipMemcpy", ctypes.c_void_p(address), content, ctypes.c_size_t(len(content)), TO_DEVICE)
    memory = (ctypes.c_uint8 * max(1, len(content))).from_address(address)
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
