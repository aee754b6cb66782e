"""A NumPy forward and backward pair in the style of a course assignment."""

import numpy as np


def affine_relu_forward(x, w, b):
    scores = x @ w + b
    return np.maximum(scores, 0), (x, w, scores)


def affine_relu_backward(dout, cache):
    x, w, scores = cache
    dscores = dout * (scores > 0)
    return dscores @ w.T, x.T @ dscores, dscores.sum(axis=0)
