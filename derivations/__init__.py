"""The catalogue: formulas in index notation."""
