"""Claims: proved by algebra for all sizes, or refuted by a counterexample."""

from .proof import Counterexample, Proof
from .verdict import counterexamples, prove

__all__ = ["Counterexample", "Proof", "counterexamples", "prove"]
