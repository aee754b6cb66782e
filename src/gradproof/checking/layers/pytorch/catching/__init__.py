"""Catching the calls of hand-written backward passes in running code."""
