"""Describe what the manual shows, as data.

With a release's code first on the path, `python tests/released.py FOLDER` writes its description there, and a
tuning file and verdicts as it stores them.
"""

import contextlib
import inspect
import io
import json
import os
import sys
from pathlib import Path
from unittest import mock

COMMANDS = (
    "explain olmoe --device gfx942 --tokens 1",
    "explain MODEL --device gfx1100",
    "check tiny --tokens 1 --backend torch",
    "bench tiny --tokens 1 --backend torch --rivals",
    "audit olmoe --device gfx942 --tokens 1",
)


def signatures(module):
    def described(thing):
        parameters = inspect.signature(thing).parameters.values()
        return [[each.name, each.kind.name, repr(each.default)] for each in parameters]

    found = {name: described(getattr(module, name)) for name in module.__all__}
    return found | {"Fp8Weight.to": described(module.Fp8Weight.to)}


def flags(parser):
    return {
        verb: {
            "/".join(action.option_strings) or action.dest: {
                "nargs": action.nargs,
                "default": action.default,
                "choices": list(action.choices or ()),
            }
            for action in sub._actions
        }
        for verb, sub in parser._subparsers._group_actions[0].choices.items()
    }


def key_paths(value, path=""):
    """List every key of a JSON report, with the type of what it holds."""
    if isinstance(value, dict):
        return {each for key, inner in value.items() for each in key_paths(inner, f"{path}.{key}")}
    if isinstance(value, list):
        return {each for inner in value for each in key_paths(inner, f"{path}[]")}
    kind = "number" if type(value) in (int, float) else type(value).__name__
    return {path if value is None else f"{path}: {kind}"}


def report_keys(command, folder):
    """Run a command. MODEL stands for a config of Qwen3-30B-A3B's size, which a Radeon must offload."""
    from transformers import Qwen3MoeConfig

    from vllm_moe_plugin import ops, tools
    from vllm_moe_plugin.ops.measure import samples
    from vllm_moe_plugin.ops.spec import Shape

    Qwen3MoeConfig(num_hidden_layers=48, architectures=["Qwen3MoeForCausalLM"]).save_pretrained(folder)
    words = [str(folder) if word == "MODEL" else word for word in command.split()]
    tiny = mock.patch.dict(samples.MODELS, tiny=(Shape(8, 512, 512, 2), ops.Routing(2)))
    with tiny, contextlib.redirect_stdout(io.StringIO()) as out:
        tools.main([*words, "--json"])
    return sorted(key_paths(json.loads(out.getvalue())))


def _write_description(folder):
    from vllm_moe_plugin import __version__, ops, settings, tools
    from vllm_moe_plugin.ops.formats import FORMATS
    from vllm_moe_plugin.runners import PLATFORMS

    names = [each for each in vars(settings).values() if str(each).startswith("VLLM_MOE_PLUGIN_")]
    description = dict(
        signatures=signatures(ops),
        flags=flags(tools.parser()),
        settings={name: list(settings.CHOICES.get(name, ())) for name in names},
        formats=list(FORMATS),
        devices=[name for platform in PLATFORMS for name in platform.profiles],
        reports={command: report_keys(command, folder / "model") for command in COMMANDS},
    )
    (folder / f"released-{__version__.rpartition('.')[0]}.json").write_text(json.dumps(description))


def _write_stored_files(folder):
    from vllm_moe_plugin.ops.backends.base import KernelConfig, Tile, Tiles
    from vllm_moe_plugin.ops.backends.plan import Plan, Span
    from vllm_moe_plugin.ops.backends.triton import cards, tuning
    from vllm_moe_plugin.ops.spec import Shape
    from vllm_moe_plugin.plan import verdicts

    os.environ["VLLM_MOE_PLUGIN_CACHE"] = str(folder)
    vector = Tiles(Tile("vector", 1, 8, 512, 2, 1), Tile("vector", 1, 4, 512, 1, 1))
    won = Span(1, (KernelConfig("triton", "vector", vector, "tuned"),), our_us=(11.0,), upstream_us=25.0)
    lost = Span(reason="slower", by_choice=True, our_us=(40.0,), upstream_us=30.0)
    verdicts.remember("key", Plan((won, lost)))
    entry = tuning.Entry(Shape(128, 2048, 768, 8), 1, vector, (vector,), 12.0, 11.0, tuning.revision())
    tuning.save_entry(cards.PROFILES["gfx942"], entry)


if __name__ == "__main__":
    _write_description(Path(sys.argv[1]))
    _write_stored_files(Path(sys.argv[1]))
