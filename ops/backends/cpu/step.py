"""Call step.c's kernels: the router, and the norms, rotations and attention of CPU mode.

They are for a few tokens. Callers first ask `takes`, and use torch if it says no.
"""

import struct
from ctypes import c_float, c_void_p
from dataclasses import dataclass

import torch

from ...spec import RENORMALIZING_FLOOR, Routing
from ..base import Choice
from . import library
from .structs import TYPES

FEW_TOKENS = 8  # for more of one request, torch's attention is faster than a token at a time
MOST_VALUES = 1 << 16  # in a row, which the kernels hold on the stack
READABLE = frozenset({torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64})
# A `Tensor` of each number of dimensions. Zeros stand for the sizes and strides that it lacks.
_PACKERS = [
    struct.Struct(f"Pq {count}q{32 - 8 * count}x {count}q{32 - 8 * count}x").pack for count in range(5)
]
_NO_TENSOR = _PACKERS[0](0, 0)


def takes(*tensors: torch.Tensor) -> bool:
    """Say whether the kernels can run now, and can read these tensors in place."""
    if torch.compiler.is_compiling() or library.missing():
        return False
    wants_gradients = torch.is_grad_enabled()
    for tensor in tensors:
        if not tensor.is_cpu or tensor.dtype not in READABLE or tensor.stride()[-1] != 1:
            return False
        if wants_gradients and tensor.requires_grad:
            return False
    return tensors[0].shape[-1] <= MOST_VALUES


def _described(tensor: torch.Tensor) -> bytes:
    """Give the bytes of step.c's `Tensor`."""
    strides = tensor.stride()
    return _PACKERS[len(strides)](tensor.data_ptr(), TYPES[tensor.dtype], *tensor.shape, *strides)


def _address(tensor: torch.Tensor | None) -> c_void_p | None:
    return None if tensor is None else c_void_p(tensor.data_ptr())


def rms_norm(
    x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Add `residual` to x, and scale each row to a root mean square of 1 and then by `weight`.

    It gives the result, and the sum before scaling if there is a residual, which has x's shape and type.
    """
    width = x.shape[-1]
    if weight.shape != (width,):
        raise ValueError(f"the weight is {list(weight.shape)}, for rows of {width}; use one value a column")
    x = x.contiguous()
    out = torch.empty_like(x)
    total = None
    if residual is not None:
        if residual.shape != x.shape or residual.dtype != x.dtype:
            raise ValueError(f"the residual is {list(residual.shape)} in {residual.dtype}; make it like x")
        residual = residual.contiguous()
        total = torch.empty_like(x)
    tensors = _address(x), _address(residual), _described(weight), _address(out), _address(total)
    library.load().rms_norm(*tensors, TYPES[x.dtype], x.numel() // width, c_float(epsilon))
    return out, total


def rotated(
    x: torch.Tensor, positions: torch.Tensor, angles: torch.Tensor, head_size: int, halves_apart: bool
) -> torch.Tensor:
    """Rotate the leading values of each head of x, `[tokens, heads * head_size]` or `[tokens, heads, size]`.

    `angles` has a row for each position: its cosines, and then its sines. A value rotates with the one that
    is half a row of `angles` away if `halves_apart`, and otherwise with its neighbour.
    """
    rows = x if x.dim() == 2 else x.flatten(1)
    tokens, width = rows.shape
    if positions.shape != (tokens,) or width % head_size or angles.shape[1] > head_size:
        raise ValueError(f"x is {list(x.shape)}; give each token a position, and whole heads of {head_size}")
    out = x.new_empty(x.shape)
    tensors = _described(positions), _described(angles), _described(rows), _address(out)
    if library.load().rotate(*tensors, width, head_size, halves_apart):
        raise IndexError(f"a position is outside the model's {len(angles)}; use a shorter --max-model-len")
    return out


def _check_heads(tokens: torch.Tensor, cache: torch.Tensor) -> None:
    _, heads, size = tokens.shape
    _, kv_heads, _, entry = cache.shape
    if heads % kv_heads or entry != 2 * size:
        raise ValueError(f"heads of {list(tokens.shape)} do not fit a cache of {list(cache.shape)}")


def store_in_cache(key: torch.Tensor, value: torch.Tensor, slots: torch.Tensor, cache: torch.Tensor) -> None:
    """Copy each token's key and value, `[tokens, KV heads, size]`, to its slot, unless that is negative.

    The cache is `[pages, KV heads, tokens in a page, key then value]`.
    """
    _check_heads(key, cache)
    is_alike = key.shape == value.shape and key.dtype == value.dtype == cache.dtype
    if not is_alike or key.shape[1] != cache.shape[1]:
        raise ValueError(f"keys and values must each be {cache.shape[1]} heads in {cache.dtype}")
    if library.load().store_in_cache(
        _described(key), _described(value), _described(slots), _described(cache)
    ):
        raise IndexError(f"a slot is outside the cache's {len(cache)} pages")


@dataclass
class Requests:
    """These are the requests of a step, in the order of their new tokens."""

    starts: torch.Tensor  # the row of each one's first new token, and then where the last one's end
    lengths: torch.Tensor  # of each one's old and new tokens together
    pages: torch.Tensor  # a row for each, with the numbers of its pages in the cache


def attend(
    requests: Requests,
    query: torch.Tensor,
    cache: torch.Tensor,
    out: torch.Tensor,
    scale: float,
    window: int | None,
    sinks: torch.Tensor | None,
) -> None:
    """Fill the rows of `out` for the requests with at most FEW_TOKENS new tokens, which are in the cache.

    `query` and `out` are `[tokens, heads, size]`. `sinks` has a score for each head.
    """
    _check_heads(query, cache)
    count = requests.lengths.shape[0]
    if out.shape != query.shape or requests.starts.shape[0] <= count or requests.pages.shape[0] < count:
        raise ValueError(f"the requests or the output do not fit a query of {list(query.shape)}")
    described = _described(requests.starts), _described(requests.lengths), _described(requests.pages)
    scores = _NO_TENSOR if sinks is None else _described(sinks.expand(query.shape[1]))
    tensors = _described(query), _described(cache), scores, _described(out)
    options = FEW_TOKENS, window or 0, c_float(scale), library.threads()
    if library.load().attend(*described, *tensors, *options):
        raise IndexError(f"a request reaches outside the batch, or the cache's {len(cache)} pages")


def route_by_softmax(routing: Routing, logits: torch.Tensor) -> Choice:
    """Choose each token's experts, for a softmax router with no groups and no bias."""
    tokens, experts = logits.shape
    if routing.top_k > experts:
        raise ValueError(f"top_k is {routing.top_k}, but there are {experts} experts; use at most that")
    weights = logits.new_empty((tokens, routing.top_k), dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    options = routing.top_k, int(routing.renormalize), c_float(RENORMALIZING_FLOOR), c_float(routing.scale)
    library.load().route_by_softmax(_described(logits), _address(weights), _address(ids), *options)
    return weights, ids
