"""Building, keeping and loading the C library. A one-line source stands for the kernels, to be quick."""

import os
import subprocess

import pytest
import torch

from tests.ops.cpu_kernels import in_a_new_process
from vllm_moe_plugin.ops.backends.cpu import library

load = library.load.__wrapped__


@pytest.fixture
def source(tmp_path, monkeypatch):
    path = tmp_path / "answer.c"
    path.write_text("int answer(void) { return 42; }")
    monkeypatch.setattr(library, "SOURCES", [path])
    return path


@pytest.fixture
def kept(source, cache):
    assert load().answer() == 42
    (path,) = (cache / "cpu").iterdir()
    return path


def put_in_place(path, content, mode=0o644):
    """Replace a file. Writing into it would change the library that this process has loaded from it."""
    path.unlink()
    path.write_bytes(content)
    path.chmod(mode)


def test_a_kept_library_is_not_built_again(kept, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    assert load().answer() == 42


@pytest.mark.parametrize(
    "damage",
    [
        lambda code: b"",
        lambda code: code[:3000],
        lambda code: code[:-1],
        lambda code: code[:4096] + bytes(len(code) - 4096),
    ],
    ids=["empty", "cut short", "one byte short", "zeroed"],
)
def test_a_damaged_library_is_built_again(kept, damage, monkeypatch):
    put_in_place(kept, damage(kept.read_bytes()))
    assert load().answer() == 42
    monkeypatch.setenv("CC", "no-such-cc")
    assert load().answer() == 42


@pytest.mark.parametrize("flaw", [None, "writable by others", "another user's", "built for another name"])
def test_a_library_that_others_could_have_put_there_is_not_loaded(kept, flaw, tmp_path, monkeypatch):
    other = tmp_path / "other.so"
    command = ["cc", "-x", "c", "-", "-shared", "-o", other]
    subprocess.run(command, input=b"int answer(void) { return 13; }", check=True)
    code = other.read_bytes()
    seal = library._seal("other.so" if flaw == "built for another name" else kept.name, code)
    put_in_place(kept, code + seal, 0o666 if flaw == "writable by others" else 0o644)
    if flaw == "another user's" and os.geteuid() == 0:
        os.chown(kept, 12345, -1)
    elif flaw == "another user's":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert load().answer() == (42 if flaw else 13)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_something_else_in_its_place(kept, make):
    kept.unlink()
    make(kept)
    assert load().answer() == 42


def test_a_cache_that_cannot_be_written(source, cache):
    cache.write_text("a file, where a folder should be")
    assert load().answer() == 42


def test_a_compiler_that_prints_latin_1(source, tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"
    compiler.write_bytes(b"echo 'erreur: op\xe9ration' >&2; exit 1")
    monkeypatch.setenv("CC", f"sh {compiler}")
    with pytest.raises(OSError, match=r"sh failed: erreur: op.ration"):
        load()
    compiler.write_bytes(b"echo 'd\xe9j\xe0 vu' >&2; cc \"$@\"")
    assert load().answer() == 42


def test_a_compiler_that_is_no_command(source, monkeypatch):
    monkeypatch.setenv("CC", 'cc "-O1')
    with pytest.raises(OSError, match="""CC is 'cc "-O1', which is no command"""):
        load()
    monkeypatch.setenv("CC", " ")
    assert load().answer() == 42


def test_the_revision_follows_the_sources_and_the_instructions(source, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    monkeypatch.setattr(library, "_cpu_flags", lambda: list(library.AVX512_EXTENSIONS))
    revisions = []
    for capability in ("DEFAULT", "AVX2", "AVX512"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda name=capability: name)
        revisions.append(library.revision())
    assert library.revision() == revisions[-1]
    monkeypatch.setattr(library, "SOURCES", [source.rename(source.with_name("moved.c"))])
    assert library.revision() == revisions[-1]
    library.SOURCES[0].write_text("int answer(void) { return 43; }")
    assert len({*revisions, library.revision()}) == 4


def test_avx512_without_vnni_takes_the_avx2_kernels(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(
        library, "_cpu_flags", lambda: ["avx2", "avx512f", "avx512bw", "avx512dq", "avx512vl"]
    )
    assert library.instructions() == "AVX2"


@pytest.mark.parametrize(
    ("lacking", "reason"),
    [(dict(CC="no-such-cc"), "no-such-cc"), (dict(ATEN_CPU_CAPABILITY="default"), "AVX2")],
)
def test_with_no_compiler_or_no_avx2_torch_serves(lacking, reason):
    code = "from tests.samples import *; assert_matches_reference('auto', *sample())"
    said = in_a_new_process(code, **lacking)
    assert reason in said and "the slower torch back end serves" in said


def test_threads_respect_affinity():
    pinned = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    said = in_a_new_process(f"{pinned}; import {library.__name__} as it; print('cores', it.cores())")
    assert said.startswith("cores 1\n")
