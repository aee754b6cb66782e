"""Estimates, the one decision, and every tuned number. Nothing here calls a layer."""
