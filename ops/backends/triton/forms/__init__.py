"""Ways to compute a GEMM, one module each. Importing a module registers its form."""

from . import grouped, vector
from .base import FORMS, Form

__all__ = ["FORMS", "Form", "grouped", "vector"]
