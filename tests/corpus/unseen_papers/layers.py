"""Plain PyTorch versions of the blind set's formulas; the set is model-written and model-labelled."""

import math

import torch
from torch.nn import functional

SIZES = {
    "lambda_return": {"T": 5},
    "crf_partition": {"T": 4, "K": 3},
    "rwkv_wkv": {"T": 5, "C": 2},
    "lif_neuron": {"T": 5, "N": 3},
    "unicornn": {"T": 5, "H": 2},
    "sinkhorn": {"N": 3, "M": 4},
    "allpole_filter": {"T": 6},
    "flownet_correlation": {"C": 2, "H": 3, "W": 4},
    "adder_layer": {"C": 2, "T": 6, "O": 2, "K": 3},
    "carafe": {"C": 2, "T": 4, "U": 2, "K": 3},
    "gaussian_spectrogram": {"T": 9},
    "coding_rate": {"D": 3, "N": 4},
    "ridge_solver": {"N": 4, "D": 3, "C": 2},
    "noisy_or": {"B": 2, "N": 4},
    "cox_loss": {"N": 6},
    "evidential_loss": {"N": 3, "K": 4},
    "lsq_quantizer": {"N": 8},
    "hard_concrete": {"N": 6},
    "gdn": {"N": 2, "C": 3},
    "tsne_loss": {"N": 4, "D": 2},
}


def _straight_through(value, stand_in):
    return value.detach() + (stand_in - stand_in.detach())


def _clip(x, low, high):
    # Passes the gradient at the bounds, whatever the version of torch.
    return torch.where((x >= low) & (x <= high), x, x.detach().clamp(low, high))


def lambda_return(r, v, gamma, lam, alive):
    ahead, returns = v[-1], []
    for t in reversed(range(len(r))):
        ahead = r[t] + gamma * alive[t] * (v[t] + lam * (ahead - v[t]))
        returns.append(ahead)
    return torch.stack(returns[::-1])


def crf_partition(e, A):
    alpha = e[0]
    for emission in e[1:]:
        alpha = emission + torch.logsumexp(alpha[:, None] + A, 0)
    return torch.logsumexp(alpha, 0)


def rwkv_wkv(k, v, w, u):
    rows = []
    for t in range(len(k)):
        scores = torch.stack([k[i] - (t - 1 - i) * w for i in range(t)] + [k[t] + u])
        rows.append((scores.softmax(0) * v[: t + 1]).sum(0))
    return torch.stack(rows)


def lif_neuron(x, beta, *, theta=1, alpha=2):
    potential, spikes = torch.zeros_like(x[0]), []
    for current in x:
        potential = beta * potential + current
        smooth = torch.atan(math.pi / 2 * alpha * (potential - theta)) / math.pi
        spikes.append(_straight_through((potential >= theta).to(x.dtype), smooth))
        potential = potential * (1 - spikes[-1])
    return torch.stack(spikes)


def unicornn(x, w, c, *, step=0.5, alpha=0.75):
    h = step * torch.sigmoid(c)
    position, velocity, rows = torch.zeros_like(w), torch.zeros_like(w), []
    for drive in x:
        velocity = velocity - h * (torch.tanh(w * position + drive) + alpha * position)
        position = position + h * velocity
        rows.append(position)
    return torch.stack(rows)


def sinkhorn(C, a, b, *, L=3, eps=0.5):
    plan = torch.exp(-C / eps)
    for _ in range(L):
        plan = plan * (a / plan.sum(1))[:, None]
        plan = plan * (b / plan.sum(0))
    return plan


def allpole_filter(x, a1, a2):
    y = [x.new_zeros(()), x.new_zeros(())]
    for t in range(len(x)):
        y.append(x[t] - a1[t] * y[-1] - a2[t] * y[-2])
    return torch.stack(y[2:])


def flownet_correlation(f, g, *, R=1):
    _, height, width = f.shape
    windows = functional.pad(g, (R, R, R, R)).unfold(1, height, 1).unfold(2, width, 1)
    return (f[:, None, None] * windows).mean(0)


def adder_layer(x, F):
    patches = x.unfold(1, F.shape[2], 1).transpose(0, 1)[None]
    patches, filters = torch.broadcast_tensors(patches, F[:, None])
    gap = (patches - filters).detach()
    stand_in = gap * filters + functional.hardtanh(-gap) * patches
    return _straight_through(-gap.abs(), stand_in).sum((2, 3))


def carafe(x, z, *, R=1):
    length, _, taps = z.shape
    windows = functional.pad(x, (R, taps)).unfold(1, taps, 1)[:, :length]
    return torch.einsum("ctk,trk->ctr", windows, z.softmax(2)).flatten(1)


def gaussian_spectrogram(x, sigma, *, K=4, S=2):
    offsets = torch.arange(K, dtype=x.dtype, device=x.device) - (K - 1) / 2
    spectrum = torch.fft.fft(x.unfold(0, K, S) * torch.exp(-0.5 * (offsets / sigma) ** 2))
    return spectrum.real**2 + spectrum.imag**2


def coding_rate(Z, *, eps=0.5):
    features, samples = Z.shape
    eye = torch.eye(samples, dtype=Z.dtype, device=Z.device)
    return torch.logdet(eye + features / (samples * eps**2) * Z.T @ Z) / 2


def ridge_solver(X, Y, lam):
    eye = torch.eye(len(X), dtype=X.dtype, device=X.device)
    return X.T @ torch.linalg.solve(X @ X.T + lam * eye, Y)


def noisy_or(p, leak):
    return 1 - (1 - leak) * (1 - p).prod(1)


def cox_loss(eta, time, event):
    log_risk = torch.stack([torch.logsumexp(eta[time >= moment], 0) for moment in time])
    return (event * (log_risk - eta)).sum()


def evidential_loss(e, target):
    alpha = e + 1
    hot = functional.one_hot(target.long(), e.shape[1]).to(e.dtype)
    risk = (hot * (alpha.sum(1, keepdim=True).digamma() - alpha.digamma())).sum(1)
    wrong = torch.distributions.Dirichlet(hot + (1 - hot) * alpha)
    return risk, torch.distributions.kl_divergence(wrong, torch.distributions.Dirichlet(torch.ones_like(e)))


def lsq_quantizer(v, s):
    step = _straight_through(s, s / math.sqrt(7 * v.numel()))
    scaled = _clip(v / step, -8, 7)
    return step * _straight_through(scaled.round(), scaled)


def hard_concrete(loga, u, *, beta=0.66):
    gate = torch.sigmoid((torch.logit(u) + loga) / beta)
    return _clip(1.2 * gate - 0.1, 0, 1), torch.sigmoid(loga + beta * math.log(11))


def gdn(x, beta, gamma):
    return x * torch.rsqrt(functional.linear(x**2, gamma, beta))


def tsne_loss(Y, A):
    apart = ~torch.eye(len(Y), dtype=torch.bool, device=Y.device)
    p = (A + A.T)[apart]
    p = p / p.sum()
    log_q = (-torch.log1p((Y[:, None] - Y).square().sum(2)))[apart].log_softmax(0)
    return (p * (p.log() - log_q)).sum()
