"""Hypothesis strategies for the arguments of a layer: the sizes and values that `explore` draws."""

from gradproof.checking.explore.strategies import arguments_like, formula_arguments

__all__ = ["arguments_like", "formula_arguments"]
