"""The table from torch's operators to index notation. An operator without a row is read through its decomposition."""

from . import elementwise, indexing, reductions, views, windows  # noqa: F401  (each adds its rows)
from .table import ROWS, Operation

__all__ = ["ROWS", "Operation"]
