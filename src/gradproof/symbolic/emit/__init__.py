"""Formulas to NumPy and torch modules."""
