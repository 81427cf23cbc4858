"""What comparing layers with their checkpoint adds to loading, for a model of Qwen3-30B-A3B's layer sizes.

python -m tests.benchmarks.comparison_cost. The file is in the page cache, so loading is at its shortest.
"""

import contextlib
import json
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

LAYERS, EXPERTS, HIDDEN, WIDTH, RUNS = 2, 128, 2048, 768, 5


def save(folder, scheme, pack):
    """Every expert is the first, so that the format's library packs only three matrices."""
    sizes = dict(hidden_size=HIDDEN, moe_intermediate_size=WIDTH, num_hidden_layers=LAYERS, head_dim=128)
    save_packed(
        build("qwen3_moe", num_experts=1, num_experts_per_tok=1, **sizes).bfloat16(), folder, scheme, pack
    )
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= {
            name.replace(".experts.0.", f".experts.{each}."): tensor.clone() for each in range(EXPERTS)
        }
        if name.endswith("mlp.gate.weight"):
            tensors[name] = tensor.repeat(EXPERTS, 1)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | dict(num_local_experts=EXPERTS)
    (folder / "config.json").write_text(json.dumps(config | dict(num_experts=EXPERTS)))


@contextlib.contextmanager
def stopwatch():
    """Seconds inside the comparison's parts, and the bytes that its samples held when it began."""
    spent, held = [], []

    def timed(function):
        def run(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            spent.append(time.perf_counter() - start)
            return result

        return run

    def measured(layers, run=compare.compare):
        samples = [each for layer in layers for each in layer.watch.samples.values()]
        held.append(sum(tensor.nbytes for each in samples for tensor in each.tensors.values()))
        timed(run)(layers)

    def mark(marked, run=written.Marked.mark):
        # A CPU gives memory its pages at the first write, which loading would pay for in any case.
        getattr(marked.module, marked.attribute).data.view(torch.uint8).zero_()
        start = time.perf_counter()
        result = run(marked)
        spent.append(time.perf_counter() - start)
        return result

    with (
        mock.patch.object(watch.Watch, "see", timed(watch.Watch.see)),
        mock.patch.multiple(written.Marked, mark=mark, check=timed(written.Marked.check)),
        mock.patch.object(compare, "compare", measured),
    ):
        yield spent, held


def loaded(config):
    """With no race, which is not loading."""
    config.compilation_config.static_forward_context.clear()
    with (
        set_current_vllm_config(config),
        mock.patch.object(startup, "adoption"),
        stopwatch() as (spent, held),
    ):
        start = time.perf_counter()
        model = get_model(vllm_config=config)
        seconds = time.perf_counter() - start
    layer = sum(each.nbytes for each in compare.layers_of(model)[0].parameters())
    return sum(spent), seconds, held[0] / LAYERS, layer


if __name__ == "__main__":
    import tests.conftest  # noqa: F401  (chooses the host platform before vLLM is imported)

    # isort: split
    import torch
    from safetensors.torch import load_file, save_file
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    from tests.families import build
    from tests.producers import PRODUCERS, save_packed
    from tests.real_vllm import config_for
    from vllm_moe_plugin.integrations.vllm import startup
    from vllm_moe_plugin.integrations.vllm.loading.checkpoint import compare, watch, written

    for producer in ("bf16", "CT W8A8", "AWQ", "CT W4A16", "CT MXFP4", "CT NVFP4 weight-only"):
        with tempfile.TemporaryDirectory() as folder:
            save(Path(folder), *PRODUCERS[producer][1:] if producer in PRODUCERS else (None, None))
            config = config_for(folder, dtype="bfloat16")
            ours, whole, held, layer = map(
                statistics.median, zip(*(loaded(config) for _ in range(RUNS)), strict=True)
            )
        print(
            f"{producer}: {1000 * ours / LAYERS:.1f} ms of {1000 * whole / LAYERS:.0f} for a layer "
            f"({ours / whole:.1%}), and {held / 1024:.0f} KiB held for a layer of {layer >> 20} MiB"
        )
