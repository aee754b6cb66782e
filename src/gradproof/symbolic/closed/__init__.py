"""Compact forms of gradients and other expressions, each proved equal to what it replaces."""
