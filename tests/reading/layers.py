"""Hand-written backward passes. Each is right; with `keep` at 0 it lacks one term."""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from gradproof.checking.explore.api import request_for
from gradproof.checking.explore.spaces import Setting, spaces_for
from gradproof.checking.options import Options
from gradproof.checking.prove.prover import Prover, Refuted
from tests.checking.layers import custom


def function(forward, backward):
    """As `custom`, with the names of the forward pass's arguments."""
    apply = custom(forward, backward)
    return functools.wraps(forward)(lambda *args: apply(*args))


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def proofs_alone(layer, *args, shapes=None, sizes=None, against=None, order=1):
    """What the prover finds with no help from `explore`: the proofs, or the result at its counterexample."""
    request = request_for(layer, args, None, None, shapes, sizes, None, against)
    (space,) = spaces_for(request, Setting())
    try:
        with space.call(space.example) as call:
            return Prover(space, space.example, call, Options(request.against, order=order)).proofs()
    except Refuted as refuted:
        return refuted.result


def is_proved(found):
    return isinstance(found, dict) and all(found.values())


def standardized(x, dim):
    rstd = (x.var(dim, correction=0, keepdim=True) + 1e-5).rsqrt()
    xhat = (x - x.mean(dim, keepdim=True)) * rstd
    return xhat, rstd


def batch_norm(x, gamma, beta):
    return gamma * standardized(x, 0)[0] + beta


def batch_norm_backward(dy, x, gamma, beta, keep=1):
    xhat, rstd = standardized(x, 0)
    g = dy * gamma
    dx = rstd * (g - keep * g.sum(0) / len(x) - xhat * (g * xhat).mean(0))
    return dx, (dy * xhat).sum(0), dy.sum(0)


def layer_norm(x, gamma, beta):
    return gamma * standardized(x, 1)[0] + beta


def layer_norm_backward(dy, x, gamma, beta, keep=1):
    xhat, rstd = standardized(x, 1)
    g = dy * gamma
    dx = rstd * (g - g.mean(1, keepdim=True) - keep * xhat * (g * xhat).mean(1, keepdim=True))
    return dx, (dy * xhat).sum(0), dy.sum(0)


def rms_norm(x, weight):
    r = (x.square().mean(1, keepdim=True) + 1e-6).rsqrt()
    return x * r * weight


def rms_norm_backward(dy, x, weight, keep=1):
    r = 1 / (x.pow(2).sum(1, keepdim=True) / x.shape[1] + 1e-6).sqrt()
    g = dy * weight
    return r * g - keep * x * r**3 * (g * x).mean(1, keepdim=True), (dy * x * r).sum(0)


def softmax(x):
    return x.softmax(1)


def softmax_backward(dy, x, keep=1):
    p = x.softmax(1)
    return p * (dy - keep * (p * dy).sum(1, keepdim=True))


def cross_entropy(logits, target):
    return F.cross_entropy(logits, target)


def cross_entropy_backward(dy, logits, target, keep=1):
    dlogits = logits.softmax(1)
    dlogits[torch.arange(len(target)), target] -= keep
    return dlogits * dy / logits.shape[0], None


def swiglu(gate, up):
    return F.silu(gate) * up


def swiglu_backward(dy, gate, up, keep=1):
    s = gate.sigmoid()
    return dy * up * (s + keep * gate * s * (1 - s)), dy * gate * s


def attention(q, k, v):
    p = (q @ k.T / math.sqrt(k.shape[1])).softmax(1)
    return p @ v


def attention_backward(dy, q, k, v, keep=1):
    scale = k.shape[1] ** -0.5
    p = (q @ k.T * scale).softmax(1)
    dp = dy @ v.T
    ds = p * (dp - keep * (p * dp).sum(1, keepdim=True)) * scale
    return ds @ k, ds.T @ q, p.T @ dy


def signs(x):
    return 2 * (x >= 0).to(x.dtype) - 1


def binarize(x):
    return x.abs().mean() * signs(x)


def plain_binarize(x):
    clipped = x.clamp(-1, 1)
    b = clipped + (signs(x) - clipped).detach()
    return x.abs().mean() * b


def binarize_backward(dy, x, keep=1):
    through_scale = (dy * signs(x)).sum() * x.sign() / x.numel()
    return x.abs().mean() * dy * (x.abs() <= 1) + keep * through_scale


class Written(NamedTuple):
    forward: Any
    backward: Any
    shapes: str
    lacks: str
    """A pattern for the term that `keep` drops."""
    against: Any = None

    def args(self, **sizes):
        sizes = {"N": 5, "H": 4, "M": 3, "E": 2} | sizes
        made = [randn(*map(sizes.get, axes.split())) for axes in self.shapes.split(",")]
        return [made[0], torch.randint(sizes["H"], (sizes["N"],))] if self.forward is cross_entropy else made


LAYERS = {
    "batch norm": Written(batch_norm, batch_norm_backward, "N H, H, H", r"sum\(\w, dy\[\w, \w\]\) / N"),
    "layer norm": Written(layer_norm, layer_norm_backward, "N H, H, H", r"rstd\[n\]\^3"),
    "rms norm": Written(rms_norm, rms_norm_backward, "N H, H", r"r\[n\]\^3"),
    "softmax": Written(softmax, softmax_backward, "N H", r"sum\(.*total\[n\]\^2"),
    "cross-entropy": Written(cross_entropy, cross_entropy_backward, "N H, N", r"delta\(h, target\[n\]\)"),
    "swiglu": Written(swiglu, swiglu_backward, "N H, N H", r"1 - sigmoid"),
    "attention": Written(attention, attention_backward, "N H, M H, M E", r"total\[\w\]\^2"),
    "binarizer": Written(binarize, binarize_backward, "N H", r"sign\(x\[n, h\]\)", plain_binarize),
}
