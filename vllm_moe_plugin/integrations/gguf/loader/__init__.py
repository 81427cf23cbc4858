"""The load format and the quantisation `moe_gguf`, which serve the families in `model/`.

`arguments.py` points an engine at them when its model is such a file. vllm-gguf-plugin keeps every other
GGUF file, and lends its kernels as a rival and a fallback.
"""

import functools

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.model_loader import register_model_loader

from .loader import GgufLoader
from .quantisation import NAME, GgufConfig


@functools.cache
def register() -> None:
    register_quantization_config(NAME)(GgufConfig)
    register_model_loader(NAME)(GgufLoader)
