"""Formulas to NumPy, torch and JAX modules."""
