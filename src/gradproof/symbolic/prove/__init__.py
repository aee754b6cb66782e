"""Claims: proved by algebra for all sizes, or refuted by a counterexample."""

from .proof import Counterexample, Proof
from .verdict import prove

__all__ = ["Counterexample", "Proof", "prove"]
