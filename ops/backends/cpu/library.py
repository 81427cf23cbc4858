"""Build the C kernels at first use, and keep the result in the cache folder."""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import shlex
import stat
import subprocess
import tempfile
from pathlib import Path

import torch

from ...files import cache_folder, replacing
from ...formats.gguf import GGML_TYPES
from ...formats.gguf.codebooks import GRIDS
from ...formats.gguf.decoders import FP4_LEVELS, IQ4_LEVELS

SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
FLAGS = (
    "-O2",
    "-ftree-vectorize",
    "-fno-trapping-math",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fopenmp",
)
INSTRUCTIONS = {"AVX2": ("-march=haswell", "-mtune=icelake-server"), "AVX512": ("-march=icelake-client",)}
# What the AVX-512 kernels use beyond what torch looks for, by Linux's names. Skylake lacks them.
AVX512_EXTENSIONS = {"avx512_vnni", "avx512vbmi", "avx512_vbmi2", "avx512_bitalg", "avx512_vpopcntdq", "gfni"}
SEAL_BYTES = hashlib.sha256().digest_size


@functools.cache
def say_once(text: str) -> None:
    logging.getLogger("vllm.moe_plugin").warning("moe plugin: %s", text)


@functools.cache
def cores() -> int:
    """Count the physical cores within the process's affinity and its container's quota."""
    import joblib

    return joblib.cpu_count(only_physical_cores=True)


def threads() -> int:
    """Give the number of threads for a call: torch's, within the cores."""
    return min(torch.get_num_threads(), cores())


def instructions() -> str:
    """Name the best instructions that this CPU has. ATEN_CPU_CAPABILITY lowers them, as it does torch's."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512" and not AVX512_EXTENSIONS.issubset(_cpu_flags()):
        return "AVX2"
    return capability


@functools.cache
def _cpu_flags() -> list[str]:
    with open("/proc/cpuinfo") as lines:
        return next((line.split() for line in lines if line.startswith("flags")), [])


def _macros() -> dict[str, object]:
    """Give what the C decoders share with the plain ones."""
    macros: dict[str, object] = {
        "FP4_LEVELS": ",".join(map(str, FP4_LEVELS)),
        "IQ4_LEVELS": ",".join(map(str, IQ4_LEVELS)),
    }
    for name, kind in GGML_TYPES.items():
        numbers = dict(kind.block.starts, values=kind.block.values, size=kind.block.size)
        if name in GRIDS:
            numbers.update(entries=GRIDS[name].entries, width=GRIDS[name].width)
        macros.update({f"{name}_{field.upper()}": number for field, number in numbers.items()})
    return macros


def _options(instruction_set: str) -> list[str]:
    definitions = [f"-D{name}={value}" for name, value in _macros().items()]
    return [*FLAGS, *INSTRUCTIONS.get(instruction_set, ()), *definitions]


def revision() -> str:
    """Give a short name that changes with the C sources, their options and the CPU's instructions.

    It builds nothing, and has a value on a CPU that cannot run the kernels too.
    """
    instruction_set = instructions()
    sources = [source.read_bytes() for source in SOURCES]
    inputs = repr([instruction_set, _options(instruction_set), sources])
    return hashlib.sha256(inputs.encode()).hexdigest()[:16]


def compiler_command(instruction_set: str) -> list[str]:
    """Give the command that compiles the kernels, less its output. Raises OSError."""
    named = os.environ.get("CC", "")
    try:
        compiler = shlex.split(named) or ["cc"]
    except ValueError as error:
        raise OSError(f"CC is {named!r}, which is no command: {error}") from error
    units = [str(source) for source in SOURCES if source.suffix == ".c"]
    return [*compiler, *_options(instruction_set), *units, "-lm"]


def _compile(instruction_set: str, output: Path) -> None:
    command = [*compiler_command(instruction_set), "-shared", "-fPIC", "-o", str(output)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OSError(f"{command[0]} failed: {done.stderr.strip()[-300:]}")


def _seal(name: str, code: bytes) -> bytes:
    """Give the digest that ends a kept file. It shows that the file is whole, and was built for that name."""
    return hashlib.sha256(name.encode() + code).digest()


def _load_kept(path: Path) -> ctypes.CDLL:
    """Load a kept library, if it is whole and only this user can have written it. Raises OSError.

    Others may be able to write to its folder, so what is checked and what is loaded are one open file.
    """
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # or a pipe of that name would block
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(os.close, descriptor)
        about = os.fstat(descriptor)
        is_private = about.st_uid in (0, os.geteuid()) and not about.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if not (stat.S_ISREG(about.st_mode) and is_private):
            raise OSError(f"another user could have written {path}")
        opened = Path(f"/proc/self/fd/{descriptor}")
        content = opened.read_bytes()
        if content[-SEAL_BYTES:] != _seal(path.name, content[:-SEAL_BYTES]):
            raise OSError(f"{path} is damaged")
        library = ctypes.CDLL(str(opened))
        on_failure.pop_all()  # the loader knows it by that number, which must never mean another file
        return library


def _keep(code: bytes, path: Path) -> None:
    """Write a library and its seal to the cache, so that no other process sees a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_bytes(code + _seal(path.name, code))
        draft.chmod(0o644)


@functools.cache
def load() -> ctypes.CDLL:
    """Load the kernels, and build them first if need be. Calls release the GIL. Raises OSError."""
    instruction_set = instructions()
    if instruction_set not in INSTRUCTIONS:
        raise OSError(f"they need AVX2, and torch reports this CPU as {instruction_set}")
    kept = cache_folder() / "cpu" / f"{revision()}.so"
    with contextlib.suppress(OSError):
        return _load_kept(kept)
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, kept.name)
        _compile(instruction_set, built)
        with contextlib.suppress(OSError):  # the cache may be full, read-only or another user's
            _keep(built.read_bytes(), kept)
            return _load_kept(kept)
        return ctypes.CDLL(str(built))


@torch.compiler.assume_constant_result
def missing() -> str:
    """Say why the kernels cannot run here, or give "" if they can."""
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
    """Name the fastest back end that can run on this CPU, and warn if it is not the kernels."""
    reason = missing()
    if reason:
        say_once(f"{reason}, so the slower torch back end serves")
        return "torch"
    return "cpu"
