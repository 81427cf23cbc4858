"""Build the C kernels at first use, and keep the result in the cache folder."""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch

from ...files import cache_folder

SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
AVX2 = ("-mavx2", "-mfma", "-mf16c")
# By torch's name for the CPU's instructions, which ATEN_CPU_CAPABILITY can lower.
INSTRUCTIONS = {"AVX2": AVX2, "AVX512": (*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")}
FLAGS = ("-O3", "-fno-trapping-math", "-march=haswell", "-mtune=icelake-server", "-fopenmp")


@functools.cache
def say_once(text: str) -> None:
    logging.getLogger("vllm.moe_plugin").warning("moe plugin: %s", text)


@functools.cache
def cores() -> int:
    """Physical ones, within the process's affinity and its container's quota."""
    import joblib

    return joblib.cpu_count(only_physical_cores=True)


def compiler_command(instructions: str) -> list[str]:
    units = [str(each) for each in SOURCES if each.suffix == ".c"]
    return [*shlex.split(os.environ.get("CC") or "cc"), *FLAGS, *INSTRUCTIONS[instructions], *units, "-lm"]


@functools.cache
def load() -> ctypes.CDLL:
    """Calls through it release the GIL."""
    instructions = torch.backends.cpu.get_cpu_capability()
    if instructions not in INSTRUCTIONS:
        raise OSError(f"they need AVX2, and torch reports this CPU as {instructions}")
    command = compiler_command(instructions)
    digest = hashlib.sha256(repr([FLAGS, instructions, *map(Path.read_bytes, SOURCES)]).encode())
    kept = cache_folder() / "cpu" / f"{digest.hexdigest()[:16]}.so"
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, kept.name)
        done = subprocess.run([*command, "-shared", "-fPIC", "-o", built], capture_output=True, text=True)
        if done.returncode:
            raise OSError(f"{command[0]} failed: {done.stderr.strip()[-300:]}")
        with contextlib.suppress(OSError):  # the cache may be full or read-only
            kept.parent.mkdir(parents=True, exist_ok=True)
            with open(draft := kept.with_suffix(f".{Path(folder).name}"), "wb") as file:
                file.write(built.read_bytes())
                file.flush()
                os.fsync(file.fileno())
            return ctypes.CDLL(str(draft.replace(kept)))
        return ctypes.CDLL(str(built))


@torch.compiler.assume_constant_result
def missing() -> str:
    """Why the kernels cannot run here, if they cannot."""
    return _missing()


@functools.cache
def _missing() -> str:
    try:
        load()
    except OSError as error:
        return f"the plugin's CPU kernels cannot be built ({error})"
    return ""


@torch.compiler.assume_constant_result
def best_backend() -> str:
    if reason := missing():
        say_once(f"{reason}, so the slower torch back end serves")
    return "torch" if reason else "cpu"
