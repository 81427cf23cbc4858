"""Experts that live in host memory, with the hot ones in a pool on the device.

tables    a layer's tensors as rows of bytes, one row for each expert
policy    which experts hold slots, in torch; `kernels` has the same in Triton, and the copies
pool      slots that layers share, and the staging memory for what they cannot hold
cached    the public class, for one layer
"""

from .cached import CachedExperts
from .pool import CachedLayer, Pool

__all__ = ["CachedExperts", "CachedLayer", "Pool"]
