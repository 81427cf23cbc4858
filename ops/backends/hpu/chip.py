"""What differs between Gaudi generations. The figures follow the hardware's description; none is tuned."""

import os
from typing import NamedTuple

import torch


class Chip(NamedTuple):
    """This describes a Gaudi, and what the installed software's op can do on it."""

    name: str
    fp8_max: float
    chunk_size: int  # the tokens that the op takes at a time
    gather_slots: int  # the most that are worth gathering; gathers run on the TPCs, of which Gaudi 3 has more
    graph: bool = True  # whether the op runs in a compiled or lazy graph
    ungated: tuple[str, ...] = ()  # the op's overloads that take `is_gated`
    low_bit: tuple[str, ...] = ()  # its int4 and MXFP4 overloads, which only newer software has
    chunks: tuple[tuple[int, int], ...] = ()  # the user's own chunk sizes, by the most tokens for each
    fp8: torch.dtype = torch.float8_e4m3fn

    def gathers(self, slots: int, experts: int) -> bool:
        """Tell whether copying out the chosen experts may pay. It moves their bytes three times."""
        return slots <= self.most_gathered(experts)

    def most_gathered(self, experts: int) -> int:
        """Return the most slots for which a gather may pay, in a layer of that many experts."""
        return min(experts // 3, self.gather_slots)

    def chunk_for(self, tokens: int) -> int:
        """Return the op's `chunk_size` for a batch."""
        for most_tokens, size in self.chunks:
            if tokens <= most_tokens:
                return size
        # 0 leaves it to the op, which is reported to be slower on Gaudi 2.
        return self.chunk_size if tokens > self.chunk_size or self.name == "gaudi2" else 0


CHIPS = {
    "gaudi2": Chip("gaudi2", fp8_max=240.0, chunk_size=256, gather_slots=64),
    "gaudi3": Chip("gaudi3", fp8_max=448.0, chunk_size=512, gather_slots=128),
}


@torch.compiler.assume_constant_result
def chip_name() -> str:
    """Return this machine's key in CHIPS. Raises ValueError if it has no such Gaudi."""
    try:
        import habana_frameworks.torch  # noqa: F401  (registers torch.hpu and its ops)
    except ImportError as error:
        raise ValueError(
            "the hpu backend needs habana-frameworks-torch, from Intel's Gaudi software; "
            "install that or use backend='torch'"
        ) from error
    name = torch.hpu.get_device_name().lower()[:6]  # type: ignore[attr-defined]
    if name not in CHIPS:
        raise ValueError(f"the chip is {name}; the hpu backend runs on {' and '.join(CHIPS)}, so use 'torch'")
    return name


@torch.compiler.assume_constant_result
def ungated_overloads() -> tuple[str, ...]:
    """List the installed op's overloads that can run experts with no gate."""
    op = torch.ops.hpu.mixture_of_experts
    return tuple(name for name in op.overloads() if "is_gated" in str(getattr(op, name)._schema))


@torch.compiler.assume_constant_result
def low_bit_overloads() -> tuple[str, ...]:
    """List the installed op's overloads for int4 and MXFP4."""
    return tuple(name for name in torch.ops.hpu.mixture_of_experts.overloads() if "4_fused" in name)


def this_chip(graph: bool) -> Chip:
    """Describe this machine's Gaudi, for calls inside a graph or outside one."""
    name, fp8_max, chunk_size, gather_slots = CHIPS[chip_name()][:4]
    return Chip(name, fp8_max, chunk_size, gather_slots, graph, ungated_overloads(), low_bit_overloads())


@torch.compiler.assume_constant_result
def is_lazy() -> bool:
    return os.environ.get("PT_HPU_LAZY_MODE", "0") == "1"


def in_graph() -> bool:
    """Tell whether this code is being traced into a graph, compiled or lazy.

    Outside a graph the op is another implementation, with other rules.
    """
    return torch.compiler.is_compiling() or is_lazy()
