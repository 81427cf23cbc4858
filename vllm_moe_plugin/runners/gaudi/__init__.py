"""Gaudi, beside vllm-gaudi and Intel Neural Compressor (INC).

platform   the `Platform`: its chips, its compiler, and what its loader makes of a checkpoint
custody    sharing a layer's weights with vllm-gaudi
inc        finding the weights after INC has converted them
tables     changes to the weights that let Intel's op run them
layer      calling the op, ours or INC's
"""

from .platform import Gaudi

__all__ = ["Gaudi"]
