"""`explain` on every MoE architecture in vLLM's registry for which transformers has a config.

python -m tests.plugin.test_every_model prints the table in docs/models.md.
"""

import contextlib
import io
import json
import multiprocessing
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest

import tests.conftest  # noqa: F401  (chooses the host platform before vLLM is imported)
from vllm_moe_plugin.tools import layers, main

PAGE = Path(__file__).parents[2] / "docs/models.md"


def default_configs():
    import transformers
    from transformers.models.auto import modeling_auto
    from vllm.model_executor.models.registry import ModelRegistry

    mappings = [
        each
        for name, each in vars(modeling_auto).items()
        if name.endswith("_MAPPING_NAMES") and name.startswith("MODEL_")
    ]
    types = {name: kind for mapping in mappings for kind, name in mapping.items() if isinstance(name, str)}
    for architecture in sorted(types.keys() & ModelRegistry.get_supported_archs()):
        kind = getattr(getattr(transformers, architecture), "config_class", None)
        with contextlib.suppress(ValueError, ImportError, TypeError):  # a few have no default
            config = (kind or transformers.CONFIG_MAPPING[types[architecture]])()
            text = config.get_text_config().to_dict()
            counts = [
                each
                for key, each in text.items()
                if key.endswith(("num_experts", "_local_experts", "_routed_experts"))
            ]
            if any(isinstance(each, list) or (each or 0) > 1 for each in counts) or "ffn_config" in text:
                yield (
                    architecture,
                    json.loads(config.to_json_string(use_diff=False)) | {"architectures": [architecture]},
                )


def forked(command, **_):
    """In place of a new interpreter, which would spend 15 seconds importing vLLM."""
    child = multiprocessing.get_context("forkserver").Process(target=quietly, args=command[3:])
    child.start()
    child.join()
    return subprocess.CompletedProcess(command, child.exitcode, "", "")


def quietly(*arguments):
    from vllm_moe_plugin.tools import inspect_model

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        inspect_model.main(*arguments)


def outcome(config):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(out := io.StringIO()):
        Path(folder, "config.json").write_text(json.dumps(config))
        with mock.patch.object(layers, "subprocess", mock.Mock(run=forked)):
            status = main(["explain", folder, "--device", "MI300X", "--json"])
    report = json.loads(out.getvalue().replace(folder, "MODEL"))
    if status:
        return "Not explained", report["error"]
    planned = [each for each in report["layers"] if each["kernels"]]
    return ("Planned", planned[0]["router"]) if planned else ("Left to vLLM", report["layers"][0]["reason"])


def table():
    multiprocessing.set_forkserver_preload(["vllm_moe_plugin.tools.inspect_model", __spec__.name])
    for architecture, config in default_configs():
        verdict, detail = outcome(config)
        yield f"| `{architecture}` | {verdict} | {detail.replace('|', '/')} |"


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_each_gives_the_plan_or_the_reason_that_the_docs_list():
    assert list(table()) == [line for line in PAGE.read_text().splitlines() if line.startswith("| `")]


if __name__ == "__main__":
    for row in table():
        print(row, flush=True)
