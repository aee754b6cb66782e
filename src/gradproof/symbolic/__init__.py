"""Formulas on SymPy: parse, derive, prove and emit. The only importer of sympy."""
