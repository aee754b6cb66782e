"""Rewrites that keep a formula's value and make it fit for floating point. Generated code starts from their result."""
