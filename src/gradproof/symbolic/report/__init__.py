"""Derivation reports: the engine's steps, worked out and typeset as a document."""

from .forward import summary
from .narrative import report, tally

__all__ = ["report", "summary", "tally"]
