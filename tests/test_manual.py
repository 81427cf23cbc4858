"""The manual's examples, read from its pages. Models that do not download are replaced by small ones."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.engines.engine import server
from tests.families import build
from tests.gguf_files import save_gguf, tiny
from vllm_moe_plugin import settings, tools

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(program):
    """Each with the settings that come before it."""
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", " ")
    for words in (shlex.split(line, comments=True) for line in text.splitlines()):
        if program in words[: 1 + sum("=" in word for word in words)]:
            at = words.index(program)
            yield dict(word.split("=", 1) for word in words[:at]), words[at + 1 :]


def named(command):
    return " ".join(command[1])


def needs_a_card(command):
    return command[1][0] == "tune"


OURS, SERVES = list(commands("vllm-moe")), list(commands("vllm"))


EXAMPLES = [
    pytest.param(
        page, downloads, marks=[pytest.mark.slow] if downloads else [], id=f"{page.name} {downloads}"
    )
    for page in PAGES
    for downloads in sorted({GRANITE in each for each in blocks(page, "python")})
]


@pytest.mark.parametrize(("page", "downloads"), EXAMPLES)
def test_the_python_examples(page, downloads, tmp_path):
    examples = [each for each in blocks(page, "python") if (GRANITE in each) == downloads]
    (script := tmp_path / "example.py").write_text("".join(examples).replace('"cuda"', '"cpu"'))
    subprocess.run(["env", "VLLM_ENABLE_V1_MULTIPROCESSING=0", sys.executable, script], check=True)


def test_every_command_parses_and_every_setting_exists():
    load_general_plugins()
    ServeSubcommand().subparser_init((vllm := FlexibleArgumentParser()).add_subparsers())
    assert len(OURS) > 5 and len(SERVES) > 3
    for parser, found in ((tools.parser(), OURS), (vllm, SERVES)):
        for _, words in found:
            parser.parse_args(words)
    shown = {name for page in PAGES for name in re.findall(r"VLLM_MOE_PLUGIN_\w+", page.read_text())}
    assert shown == {value for value in vars(settings).values() if str(value).startswith("VLLM_MOE_PLUGIN_")}


def test_every_link_has_a_target():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / (path or page.name)).read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert not anchor or anchor in anchors, f"{page.name} links to {path}#{anchor}"


@pytest.mark.slow
@pytest.mark.timeout(7200)
@pytest.mark.parametrize("command", [each for each in OURS if not needs_a_card(each)], ids=named)
def test_our_commands_run(command, tmp_path):
    environment, words = command
    if words[0] in ("explain", "check") and words[1] != GRANITE:
        if words[1].endswith(".gguf"):
            words[1] = str(save_gguf(tiny("qwen3_moe"), tmp_path / "model.gguf"))
        else:
            sizes = dict(num_attention_heads=8, num_local_experts=8, max_position_embeddings=1 << 15)
            build("mixtral", **sizes).save_pretrained(tmp_path)
            words[1] = str(tmp_path)
    given = [f"{name}={value}" for name, value in environment.items()]
    subprocess.run(["env", *given, sys.executable, "-m", "vllm_moe_plugin", *words], check=True)


@pytest.mark.slow
def test_the_server_that_needs_no_card(tmp_path):
    (words,) = [words for environment, words in SERVES if settings.HOST in environment]
    with server([Path(sys.executable).with_name("vllm"), *words], tmp_path / "log") as ask:
        question = dict(role="user", content="What is the capital of France?")
        assert "Paris" in ask("/v1/chat/completions", dict(messages=[question], temperature=0, max_tokens=16))
