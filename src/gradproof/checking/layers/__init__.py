"""Layers as pure functions. All that knows autograd, strides, modules or operators is here."""
