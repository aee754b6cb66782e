"""Plain PyTorch versions of the second blind set, which is model-written and model-labelled."""

import math

import torch
import torch.nn.functional as F

SIZES = {
    "holt": {"T": 5},
    "garch": {"T": 5},
    "sru": {"T": 4, "D": 3},
    "lru": {"T": 5, "D": 2},
    "momentum_hypergradient": {"T": 4, "D": 3},
    "monotonic_alignment": {"B": 2, "T": 5},
    "clenshaw": {"N": 3, "K": 5},
    "local_response_norm": {"N": 2, "C": 7},
    "dynamic_conv": {"T": 5, "C": 2, "K": 3},
    "dilation": {"T": 8, "K": 3},
    "ntm_shift": {"N": 5},
    "gp_evidence": {"N": 4},
    "infomax_ica": {"N": 4, "D": 3},
    "nmu": {"B": 2, "I": 4, "O": 3},
    "dice": {"B": 2, "N": 5},
    "weight_norm": {"B": 2, "I": 4, "O": 3},
    "ppo_clip": {"N": 8},
    "kumaraswamy": {"N": 4},
    "negative_binomial": {"N": 3, "G": 2},
    "arcface": {"N": 3, "C": 4},
}


def holt(x, alpha, beta, l0, b0):
    level, trend, out = l0, b0, []
    for value in x:
        new = alpha * value + (1 - alpha) * (level + trend)
        level, trend = new, beta * (new - level) + (1 - beta) * trend
        out.append(level + trend)
    return torch.stack(out)


def garch(r, omega, alpha, beta, v0):
    variance, total = v0, 0
    for value in r:
        total = total + torch.log(variance) + value**2 / variance
        variance = omega + alpha * value**2 + beta * variance
    return total / 2


def sru(u, uf, ur, x, vf, vr, c0):
    cell, out = c0, []
    for t in range(len(u)):
        forget, reset = torch.sigmoid(uf[t] + vf * cell), torch.sigmoid(ur[t] + vr * cell)
        cell = torch.lerp(u[t], cell, forget)
        out.append(torch.lerp(x[t], cell, reset))
    return torch.stack(out)


def lru(u, nu, theta):
    pole = torch.exp(torch.complex(-nu.exp(), theta))
    gain = torch.sqrt(-torch.expm1(-2 * nu.exp()))
    state, out = torch.zeros_like(pole), []
    for row in u:
        state = pole * state + gain * row
        out.append(state.real)
    return torch.stack(out)


def momentum_hypergradient(lr, gamma, w0, A, c):
    hessian = (A + A.T) / 2
    w, v, out = w0, torch.zeros_like(w0), []
    for rate in lr:
        v = gamma * v - (1 - gamma) * (hessian @ w - c)
        w = w + rate * v
        out.append(w)
    return torch.stack(out)


def monotonic_alignment(e, prev):
    p = torch.sigmoid(e)
    carried, out = 0, []
    for j in range(e.shape[1]):
        mass = carried + prev[:, j]
        out.append(mass * p[:, j])
        carried = mass - out[-1]
    return torch.stack(out, 1)


def clenshaw(x, c0, c):
    lower, upper = torch.ones_like(x), x
    total = c0 * lower
    for coefficient in c:
        total = total + coefficient * upper
        lower, upper = upper, 2 * x * upper - lower
    return total


def local_response_norm(x, R=2, kappa=2.0, alpha=0.1, beta=0.75):
    energy = F.pad(x**2, (R, R)).unfold(1, 2 * R + 1, 1).sum(-1)
    return x / (kappa + alpha * energy) ** beta


def dynamic_conv(x, z):
    taps = z.shape[1]
    windows = F.pad(x, (0, 0, taps - 1, 0)).unfold(0, taps, 1)
    return torch.einsum("tck,tk->tc", windows, z.softmax(1).flip(1))


def dilation(x, w, S=2):
    return (x.unfold(0, len(w), S) + w).amax(1)


def ntm_shift(w, s, gamma):
    sharp = sum(s[k] * w.roll(k) for k in range(len(s))) ** gamma
    return sharp / sharp.sum()


def gp_evidence(y, ell, sigma, x):
    scaled = (x[:, None] - x) / ell
    factor = torch.linalg.cholesky(torch.exp(-(scaled**2) / 2) + sigma**2 * torch.diag(torch.ones_like(y)))
    white = torch.linalg.solve_triangular(factor, y[:, None], upper=False)
    return -(white**2).sum() / 2 - factor.diagonal().log().sum() - len(y) * math.log(2 * math.pi) / 2


def infomax_ica(W, x):
    u = x @ W.T
    return (F.logsigmoid(u) + F.logsigmoid(-u)).sum() + len(x) * torch.linalg.slogdet(W).logabsdet


def nmu(x, W):
    return (1 + W * (x[:, None, :] - 1)).prod(-1)


def dice(p, g, eps=1e-3):
    return 2 * (p * g).sum(1) / ((p**2 + g**2).sum(1) + eps)


def weight_norm(x, v, g):
    return F.linear(x, v) * g / torch.linalg.vector_norm(v, dim=1)


def ppo_clip(logp, old, A, eps=0.2):
    ratio = torch.exp(logp - old)
    # Not clamp, whose slope at the bounds depends on the version of torch.
    clipped = torch.where(ratio < 1 - eps, 1 - eps, torch.where(ratio > 1 + eps, 1 + eps, ratio))
    return torch.minimum(ratio * A, clipped * A).mean()


def kumaraswamy(a, b, u):
    return torch.exp(torch.log(-torch.expm1(torch.log1p(-u) / b)) / a)


def negative_binomial(eta, theta, y):
    logits = eta - theta.log()
    ways = torch.lgamma(y + theta) - torch.lgamma(theta) - torch.lgamma(y + 1)
    return (ways + theta * F.logsigmoid(-logits) + y * F.logsigmoid(logits)).sum()


def arcface(cs, target, s=4.0, m=0.5):
    column = target[:, None]
    logits = cs.scatter(1, column, torch.cos(torch.acos(cs.gather(1, column)) + m))
    return F.cross_entropy(s * logits, target, reduction="none")
