"""Compact forms of gradients and other expressions, each proved equal to what it replaces."""

from .forms import ClosedForm, closed_gradient, difference, expectation, simplify, supporting_forms, total_derivative
from .terms import length

__all__ = [
    "ClosedForm",
    "closed_gradient",
    "difference",
    "expectation",
    "length",
    "simplify",
    "supporting_forms",
    "total_derivative",
]
