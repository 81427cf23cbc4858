"""Notice writes to tables, even those that torch does not count: through `.data`, or in inference mode.

torch can mark memory as copy-on-write, and clears the mark before anything is given a pointer to write
through. With no second holder it copies nothing, so the mark is a free sign that memory may have changed.
"""

import contextlib
import weakref
import zlib
from collections.abc import Iterator, Sequence

import torch

# Shared by all pools, since the first to look sets the mark again.
_checksums: "weakref.WeakKeyDictionary[torch.UntypedStorage, object]" = weakref.WeakKeyDictionary()


def is_watched(table: torch.Tensor) -> bool:
    """Whether `contents` has found that it can see every write. It cannot in pinned or mapped memory."""
    return table.untyped_storage() in _checksums


def _mark(table: torch.Tensor) -> bool:
    """Set the mark, and return whether that could be done."""
    try:
        torch._lazy_clone(table.detach())
    except RuntimeError:
        return False
    return True


@contextlib.contextmanager
def contents(tables: Sequence[torch.Tensor]) -> Iterator[list[object]]:
    """Give a value that changes with what the tables hold. Inside, they may be read but not written."""
    try:
        yield [_content(table) for table in tables]
    finally:
        # Our own kernels take pointers too.
        for table in tables:
            if is_watched(table):
                _mark(table)


def _is_marked(table: torch.Tensor) -> bool:
    return torch._C._is_cow_tensor(table)  # type: ignore[attr-defined]


def _content(table: torch.Tensor) -> object:
    storage = table.untyped_storage()
    if _is_marked(table) and storage in _checksums:
        return _checksums[storage]
    if not _mark(table):
        return _glimpse(table)
    # Another reader may only have asked for the address, which should not empty a pool.
    raw = torch.empty(0, dtype=torch.uint8, device=table.device).set_(storage)
    _checksums[storage] = zlib.crc32(raw.numpy().data) if table.is_cpu else object()
    _mark(table)
    return _checksums[storage]


def _glimpse(table: torch.Tensor) -> object:
    """Return torch's count of writes, and a few values of each expert."""
    version = None if table.is_inference() else table._version
    if not (table.is_cpu and table.dim()):
        return version
    strides = (slice(None, None, -(-size // 3)) for size in table.shape[1:])
    values = table.detach()[(slice(None), *strides)]
    return version, values.contiguous().view(torch.uint8).numpy().tobytes()
