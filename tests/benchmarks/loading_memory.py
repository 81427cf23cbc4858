"""Tensor memory at its peak while vLLM loads packed experts, beside the packed bytes.

python -m tests.benchmarks.loading_memory. The checkpoint is mapped from disk, and is not counted.
"""

import tempfile
from pathlib import Path

LAYERS = 8


def peak_bytes(run, mapped_file):
    from torch.profiler import profile

    with profile(profile_memory=True) as watched:
        result = run()
    changes = [each for each in watched.profiler.kineto_results.events() if each.name() == "[memory]"]
    held = peak = 0
    for change in sorted(changes, key=lambda each: each.start_ns()):
        held += change.nbytes() * (abs(change.nbytes()) != mapped_file.stat().st_size)
        peak = max(peak, held)
    return result, peak


if __name__ == "__main__":
    import tests.conftest  # noqa: F401  (chooses the host platform before vLLM is imported)
    from tests.families import build
    from tests.producers import PRODUCERS, save_packed
    from tests.real_vllm import load

    sizes = dict(hidden_size=256, moe_intermediate_size=256, num_experts=64, num_hidden_layers=LAYERS)
    for producer in ("AWQ", "CT W4A16", "CT MXFP4", "CT NVFP4 weight-only"):
        with tempfile.TemporaryDirectory() as folder:
            save_packed(build("qwen3_moe", **sizes).half(), Path(folder), *PRODUCERS[producer][1:])
            (model, _), peak = peak_bytes(
                lambda folder=folder: load(folder, dtype="float16"), Path(folder, "model.safetensors")
            )
        packed = sum(each.nbytes for name, each in model.named_parameters() if ".routed_experts." in name)
        others = sum(each.nbytes for each in model.parameters()) - packed
        over = (peak - others - packed) / (packed / LAYERS)
        print(f"{producer}: {packed / 1e6:.1f} MB packed, and {over:.2f} packed layers more at the peak")
