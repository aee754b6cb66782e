"""Watching torch's operators: the one recorder, the float64 replay, and simulated rounding."""
