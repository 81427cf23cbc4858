"""Intel Neural Compressor's real FP8 conversion of gates, on the CPU."""

from unittest import mock

from neural_compressor.torch.algorithms.fp8_quant._core import patching_common
from neural_compressor.torch.quantization import FP8Config, convert

GATES = ["ReplicatedLinear", "GateLinear"]


def convert_gates(model, folder):
    """On a CPU, INC leaves vLLM's classes out of its table."""
    rows = dict.fromkeys(GATES, patching_common._mod_default_dict["ReplicatedLinear"])
    config = FP8Config(
        fp8_config="E4M3",
        use_qdq=True,
        scale_method="unit_scale",
        dump_stats_path=f"{folder}/stats",
        allowlist={"names": [], "types": GATES},
    )
    with mock.patch.dict(patching_common.mod_default_dict, rows):
        return convert(model, config)
