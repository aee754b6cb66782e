"""Each formula of the catalogue in PyTorch: torch's own layer where there is one, otherwise written by hand.

Nothing here is generated, since code from the same formula would share its mistakes.
"""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from checks import sequences

CONSTANTS = {
    "avg_pool2d": {"kernel_size": 2, "stride": 1},
    "conv1d": {"stride": 3, "padding": 2, "dilation": 2},
    "conv2d": {"stride": 2, "padding": 1, "dilation": 2},
    "cross_entropy": {"label_smoothing": 0.1},
    "groupnorm": {"G": 2},
    "learned_step_size": {"grad_scale": 0.5},
    "max_pool2d": {"kernel_size": 2, "stride": 1},
}
"""Where a default would hide a term or make every example large. Both sides are given these."""


def straight_through(value, stand_in):
    return value.detach() + (stand_in - stand_in.detach())


def closed_clamp(x, low, high):
    """With the whole gradient at the bounds, as the formulas have it. torch's own has none there from 2.14 on."""
    return torch.where((x >= low) & (x <= high), x, x.clamp(low, high))


def sign(w):
    return 2 * (w >= 0).to(w.dtype) - 1


def binary_stochastic(w, u):
    return straight_through(torch.where(u < ((w + 1) / 2).clamp(0, 1), 1, -1).to(w.dtype), w)


def binary_deterministic(w):
    return straight_through(sign(w), w)


# The operators under F.batch_norm and its kin: the wrappers refuse to normalise a single value.
def batchnorm(x, gamma, beta):
    return torch.batch_norm(x, gamma, beta, None, None, True, 0.0, 1e-5, False)


def groupnorm(x, gamma, beta, G):
    return torch.group_norm(x, G, gamma, beta)


def add_rmsnorm(x, residual, weight):
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, 1e-6), total


def cross_entropy(x, target, label_smoothing):
    return F.cross_entropy(x.reshape(-1, x.shape[-1]), target.reshape(-1), label_smoothing=label_smoothing)


def squared_hinge(x, target):
    return F.relu(1 - (2 * F.one_hot(target, x.shape[1]) - 1) * x).square().mean()


def rotary(x):
    """As a product of complex numbers."""
    first, second = x.chunk(2, dim=-1)
    positions, features = (torch.arange(size, dtype=x.dtype, device=x.device) for size in first.shape[-2:])
    angles = torch.outer(positions, 10000 ** (-features / len(features)))
    turned = torch.complex(first, second) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], dim=-1)


def fake_quantize(x, scale, zero_point):
    """torch's own operator rounds in float32 and takes whole zero points only; a test compares with it there."""
    code = (x / scale).round() + zero_point
    return straight_through((code.clamp(0, 255) - zero_point) * scale, x * ((code >= 0) & (code <= 255)))


def learned_step_size(x, step, grad_scale):
    step = straight_through(step, grad_scale * step)
    levels = closed_clamp(x / step, -8, 7)
    return straight_through(levels.round(), levels) * step


def binary_xnor(w):
    return (w * sign(w)).mean(1, keepdim=True) * straight_through(sign(w), closed_clamp(w, -1, 1))


def binary_bitnet(w):
    scale = w.abs().mean().clamp(min=1e-5)
    return straight_through((w / scale).round().clamp(-1, 1) * scale, w)


def focal_loss(x, target):
    surprise = F.cross_entropy(x, target, reduction="none")
    return (torch.expm1(-surprise).square() * surprise).mean()


def contrastive_loss(a, b, logit_scale):
    logits, labels = logit_scale.exp() * (a @ b.T), torch.arange(len(a), device=a.device)
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


def multivariate_gaussian_nll(x, mu, factor, diagonal):
    """From the whole covariance, as the formula is. Woodbury's identity is more accurate where the diagonal is tiny."""
    covariance, errors = factor @ factor.T + diagonal.diag(), (x - mu).T
    distances = (errors * (covariance.inverse() @ errors)).sum(0)
    return (distances.mean() + torch.linalg.slogdet(2 * torch.pi * covariance).logabsdet) / 2


LAYERS = {
    "add_rmsnorm": add_rmsnorm,
    "attention": F.scaled_dot_product_attention,
    "avg_pool2d": F.avg_pool2d,
    "batchnorm": batchnorm,
    "batchnorm2d": batchnorm,
    "batchnorm_inference": F.batch_norm,
    "bilinear_sample": lambda image, grid: F.grid_sample(image, grid, align_corners=False),
    "binary_activation": lambda x: straight_through(sign(x), closed_clamp(x, -1, 1)),
    "binary_bitnet": binary_bitnet,
    "binary_deterministic": binary_deterministic,
    "binary_linear": lambda a, w, b: a @ binary_deterministic(w) + b,
    "binary_sign": lambda w: sign(w) + 0 * w,
    "binary_stochastic": binary_stochastic,
    "binary_xnor": binary_xnor,
    "causal_attention": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "contrastive_loss": contrastive_loss,
    "conv1d": F.conv1d,
    "conv2d": F.conv2d,
    "cosine_similarity": lambda a, b: F.cosine_similarity(a, b, dim=-1),
    "cross_entropy": cross_entropy,
    "cumprod": lambda x: x.cumprod(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "delta_rule": sequences.delta_rule,
    "embedding": F.embedding,
    "fake_quantize": fake_quantize,
    "focal_loss": focal_loss,
    "gated_linear_attention": sequences.gated_linear_attention,
    "gaussian_nll": F.gaussian_nll_loss,
    "geglu": lambda gate, up: F.gelu(gate) * up,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "groupnorm": groupnorm,
    "gru": sequences.gru,
    "hard_sigmoid": lambda x: F.hardtanh((x + 1) / 2, 0, 1),
    "instancenorm": lambda x, gamma, beta: groupnorm(x, gamma, beta, len(gamma)),
    "kl_divergence": lambda log_q, p: F.kl_div(log_q, p, reduction="batchmean"),
    "layernorm": lambda x, gamma, beta: F.layer_norm(x, gamma.shape, gamma, beta),
    "learned_step_size": learned_step_size,
    "linear": F.linear,
    "log_softmax": lambda x: x.log_softmax(-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "lstm": sequences.lstm,
    "max_pool2d": F.max_pool2d,
    "multivariate_gaussian_nll": multivariate_gaussian_nll,
    "relu": F.relu,
    "rmsnorm": lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
    "rnn": sequences.rnn,
    "rotary": rotary,
    "selective_scan": sequences.selective_scan,
    "silu": F.silu,
    "softmax": lambda x: x.softmax(-1),
    "softplus": F.softplus,
    "squared_hinge": squared_hinge,
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "volume_rendering": sequences.volume_rendering,
    "weightnorm": lambda v, g: torch._weight_norm(v, g),
}


def plain_attention(q, k, v, is_causal=False):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)


TWICE_DIFFERENTIABLE = LAYERS | {
    # The fused kernel has no double backward.
    "attention": plain_attention,
    "causal_attention": lambda q, k, v: plain_attention(q, k, v, is_causal=True),
    # The fused operator's double backward holds the norm constant, and fails torch's own gradgradcheck.
    "weightnorm": lambda v, g: v * g / v.norm(dim=1, keepdim=True),
}
