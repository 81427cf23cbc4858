"""The built package, outside the checkout."""

import email
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.engines.engine import SMALL
from tests.families import NEW_TOKENS, PROMPTS, build, greedy_tokens
from vllm_moe_plugin.ops.backends.cpu import library
from vllm_moe_plugin.settings import HOST_ENVIRONMENT

ROOT, UV = Path(__file__).parents[1], Path(sys.executable).with_name("uv")
SCRIPT = f"""
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    greedy = SamplingParams(temperature=0, max_tokens={NEW_TOKENS})
    (reply,) = LLM("model", **{SMALL}).generate(dict(prompt_token_ids={PROMPTS[0]}), greedy)
    print("tokens", list(reply.outputs[0].token_ids))
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert done.returncode == 0, done.stdout[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The wheel is built from the sdist, which is built from a copy of the checkout."""
    folder = tmp_path_factory.mktemp("package")
    shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=shutil.ignore_patterns(".*", "*.egg-info"))
    run(UV, "build", "--python", sys.executable, "--out-dir", "dist", "source", cwd=folder)
    return folder / "dist"


def test_the_wheel_and_the_sdist(dist):
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        about = email.message_from_bytes(
            wheel.read(next(name for name in names if name.endswith("METADATA")))
        )
    sources = {
        f"vllm_moe_plugin/{path.relative_to(ROOT)}"
        for part in ("ops", "patches")
        for path in (ROOT / part).rglob("*.py")
    }
    assert names >= {"vllm_moe_plugin/py.typed", *sources}
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"vllm_moe_plugin"}
    assert [each for each in about.get_all("Requires-Dist") if "extra" not in each] == [
        "filelock",
        "joblib",
        "packaging",
        "platformdirs",
        "pydantic>=2",
        "rich",
    ]
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
        assert {each.name for each in library.SOURCES} < {Path(name).name for name in wheel.namelist()}
    with tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        assert any(name.endswith("/py.typed") for name in sdist.getnames())


def test_only_the_gguf_loader_needs_its_extra():
    paths = [path.relative_to(ROOT).with_suffix("") for path in (ROOT / "vllm_moe_plugin").rglob("*.py")]
    names = [".".join(each.parts) for each in paths if "gguf" not in each.parts and each.name[0] != "_"]
    absent = "sys.modules.update(gguf=None, vllm_gguf_plugin=None, neural_compressor=None)"
    run(sys.executable, "-c", f"import sys; {absent}; import {', '.join(names)}", cwd=ROOT)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installing_is_all_it_takes(dist, source, tmp_path, monkeypatch):
    run(UV, "venv", "--python", sys.executable, "env", cwd=tmp_path)

    def pip(*arguments):
        return run(UV, "pip", *arguments, "--python", "env", cwd=tmp_path)

    pip("install", "--compile-bytecode", "-r", ROOT / "ci/vllm-0.36.txt")
    before = set(pip("freeze").splitlines())
    pip("install", next(dist.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}")
    changed = {re.match(r"[\w-]+", each)[0] for each in set(pip("freeze").splitlines()) ^ before}
    assert changed == {"vllm-moe-plugin", "joblib", "platformdirs"}

    model = build("olmoe")
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "script.py").write_text(SCRIPT)
    for name in HOST_ENVIRONMENT:
        monkeypatch.delenv(name)  # a user sets VLLM_MOE_PLUGIN_HOST alone
    said = run("env/bin/python", "script.py", cwd=tmp_path)
    assert "moe plugin: 2/2 layers on cpu" in said and f"tokens {greedy_tokens(model)[0]}" in said
    for line in (ROOT / "README.md").read_text().splitlines():
        if line.startswith("vllm-moe explain"):
            assert "fast path" in run("sh", "-c", f"env/bin/{line}", cwd=tmp_path)
    assert "0.4.0" in run("env/bin/python", "-m", "vllm_moe_plugin", "--version", cwd=tmp_path)
