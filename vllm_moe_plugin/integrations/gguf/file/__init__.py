"""Find the GGUF file that a name stands for, on the disk or on the hub, and read it."""

from .header import BadFile
from .hub import HubOptions
from .names import is_gguf_name, opened
from .parts import GgufFile

__all__ = ["BadFile", "GgufFile", "HubOptions", "is_gguf_name", "opened"]
