"""The catalogue's layers over time, in PyTorch: torch's own where there is one, otherwise a loop under autograd."""

import torch

# With biases, one layer, no dropout, in training, one direction, time first.
OPTIONS = (True, 1, 0.0, True, False, False)


def rnn(x, h0, *weights):
    return torch.rnn_tanh(x, h0, weights, *OPTIONS)


def lstm(x, h0, c0, *weights):
    return torch.lstm(x, (h0, c0), weights, *OPTIONS)


def gru(x, h0, *weights):
    return torch.gru(x, h0, weights, *OPTIONS)


def steps(*tensors):
    """Indexing each step instead would make the backward pass quadratic in time."""
    return zip(*(each.unbind(-2) for each in tensors), strict=True)


def selective_scan(u, step, A, B, C):
    state, rows = 0, []
    for u_t, step_t, B_t, C_t in steps(u, step, B, C):
        state = (step_t[..., None] * A).exp() * state + (step_t * u_t)[..., None] * B_t[:, None]
        rows.append((state @ C_t[..., None])[..., 0])
    return torch.stack(rows, -2)


def gated_linear_attention(q, k, v, g):
    state, rows = 0, []
    for q_t, k_t, v_t, gate in steps(q, k, v, g.exp()):
        state = gate[..., None] * state + k_t[..., None] * v_t[..., None, :]
        rows.append(q_t[..., None, :] @ state)
    return torch.cat(rows, -2)


def delta_rule(q, k, v, beta):
    state, rows = k.new_zeros(*k.shape[:-2], k.shape[-1], v.shape[-1]), []
    for q_t, k_t, v_t, write in steps(q, k, v, beta[..., None] * k):
        state = state + write[..., None] * (v_t[..., None, :] - k_t[..., None, :] @ state)
        rows.append(q_t[..., None, :] @ state)
    return torch.cat(rows, -2)


def volume_rendering(sigma, color, spacing):
    thickness = sigma * spacing
    in_front = torch.nn.functional.pad(thickness, (1, 0))[..., :-1].cumsum(-1)
    return (((-in_front).exp() * -torch.expm1(-thickness))[..., None] * color).sum(-2)
