"""Experts that live in host memory, with the hot ones in a pool on the device.

tables    a layer's tensors as rows of bytes, one row for each expert
policy    which experts hold entries, in torch
transfer  the copies, in torch; `kernels` has these two in Triton
mailbox   misses that the CPU computes; `handover` has the card's side, and `protocol` what they share
pool      entries that layers share, and the staging memory for what they cannot hold
compute   one call of a pool's layer
cached    the public class, for one layer
"""

from .cached import CachedExperts
from .compute import OffloadedRun
from .pool import CachedLayer, Pool

__all__ = ["CachedExperts", "CachedLayer", "OffloadedRun", "Pool"]
