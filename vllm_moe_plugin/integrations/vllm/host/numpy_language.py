"""The part of `triton.language` that vLLM's model runner uses, on NumPy's scalars and arrays.

`//` and `%` are NumPy's, which differ from Triton's for negative numbers. The listed kernels divide none.
"""

import builtins
import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

Value = np.ndarray  # or a scalar, which has the same operators

int1 = np.bool_
int32 = np.int32
int64 = np.int64
float32 = np.float32

exp = np.exp
full = np.full
log = np.log
max = np.max
maximum = np.maximum
range = builtins.range
sum = np.sum

UNKNOWN_BYTES = 1 << 40  # the extent of memory of which only the start is known


class ArrayPointer:
    """A pointer is an offset into a flat array, or an array of such offsets."""

    __slots__ = ("memory", "offset")
    __array_ufunc__ = None  # so that NumPy leaves `array + pointer` to `__radd__`

    def __init__(self, memory: np.ndarray, offset: Value | int) -> None:
        self.memory = memory
        self.offset = offset

    def __add__(self, step: Value) -> "ArrayPointer":
        return ArrayPointer(self.memory, self.offset + step)

    def __sub__(self, step: Value) -> "ArrayPointer":
        return ArrayPointer(self.memory, self.offset - step)

    __radd__ = __add__


def pointer_to(tensor: torch.Tensor) -> ArrayPointer:
    """Point to a tensor's first element. As on a card, offsets may reach the rest of its storage."""
    if tensor.dtype == torch.bfloat16:  # which NumPy lacks; only the logits have it, and they are only read
        widened = _whole_storage(tensor).float().numpy()
        widened.flags.writeable = False
        return ArrayPointer(widened, int(tensor.storage_offset()))
    if tensor.dim() == 1 and tensor.nbytes == tensor.untyped_storage().nbytes():
        return ArrayPointer(tensor.numpy(), 0)
    return ArrayPointer(_whole_storage(tensor).numpy(), int(tensor.storage_offset()))


def _whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


class pointer_type(NamedTuple):
    element: type


def cast(value: Value, dtype: type | pointer_type) -> Value | ArrayPointer:
    """Convert a value to a type, or an address to a pointer."""
    if not isinstance(dtype, pointer_type):
        return dtype(value)
    memory = (ctypes.c_byte * UNKNOWN_BYTES).from_address(int(value))
    return ArrayPointer(np.frombuffer(memoryview(memory), dtype.element), 0)


def load(pointer: ArrayPointer, mask: Value | None = None, other: float = 0) -> Value:
    """Read the places that the mask allows. As in Triton, the pointer and the mask are broadcast together."""
    if mask is None:
        return pointer.memory[pointer.offset]
    offsets, allowed = _alike(pointer.offset, mask)
    values = np.full(allowed.shape, other, pointer.memory.dtype)
    values[allowed] = pointer.memory[offsets[allowed]]
    return values


def store(pointer: ArrayPointer, value: Value, mask: Value | None = None) -> None:
    """Write the places that the mask allows."""
    if mask is None:
        pointer.memory[pointer.offset] = value
        return
    offsets, values, allowed = _alike(pointer.offset, value, mask)
    pointer.memory[offsets[allowed]] = values[allowed]


def _alike(*values: Value | int) -> Sequence[np.ndarray]:
    """Broadcast to one shape. NumPy's own function is slow even where there is nothing to do."""
    arrays = [np.asarray(each) for each in values]
    if all(each.shape == arrays[0].shape for each in arrays):
        return arrays
    return np.broadcast_arrays(*arrays)


def where(condition: Value, if_true: Value, if_false: Value) -> Value:
    if isinstance(condition, np.ndarray):
        return np.where(condition, if_true, if_false)
    return if_true if condition else if_false


def arange(start: int, end: int) -> Value:
    return np.arange(start, end)


def cdiv(dividend: Value, divisor: Value) -> Value:
    return (dividend + divisor - 1) // divisor


def multiple_of(value: Value, factor: int) -> Value:
    return value


def debug_barrier() -> None:
    """Do nothing, since one thread runs a program."""
