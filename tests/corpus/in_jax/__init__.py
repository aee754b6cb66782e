"""Faulty JAX layers, each with its correct twin, in any dtype. Model-written and model-labelled."""

from tests.corpus.in_jax import dense, rules, structured, unseen
from tests.corpus.in_jax.pairs import cases

__all__ = ["cases", "dense", "rules", "structured", "unseen"]
