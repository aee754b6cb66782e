"""The generated `backward` beside hand-written NumPy and torch: one thread, forward statistics included.

python -m benchmarks.generated_speed [FORMULA...]
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import itertools
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import gradproof as gp
from checks.layers import CONSTANTS as TESTED
from checks.layers import LAYERS

EPS = 1e-5
SIZES: dict[str, dict[str, Any]] = {
    "attention": {"...": (1, 16), "T": 256, "S": 256, "D": 64, "E": 64},
    "causal_attention": {"...": (1, 16), "T": 256, "S": 256, "D": 64, "E": 64},
    "batchnorm2d": {"N": 16, "C": 64, "H": 32, "W": 32},
    "avg_pool2d": {"N": 16, "C": 64, "H": 32, "W": 32},
    "max_pool2d": {"N": 16, "C": 64, "H": 32, "W": 32},
    "conv1d": {"N": 16, "C": 64, "L": 1024, "F": 64, "K": 3},
    "conv2d": {"N": 16, "C": 64, "H": 32, "W": 32, "F": 64, "A": 3, "B": 3},
    "bilinear_sample": {"N": 16, "C": 16, "H": 64, "W": 64, "P": 64, "Q": 64},
    "contrastive_loss": {"N": 1024, "D": 128},
    "multivariate_gaussian_nll": {"N": 4096, "D": 256, "R": 64},
    "volume_rendering": {"...": 4096, "S": 128, "C": 3},
    "rnn": {"T": 256, "N": 32, "D": 128, "H": 128},
    "gru": {"T": 256, "N": 32, "D": 128, "H": 128},
    "lstm": {"T": 256, "N": 32, "D": 128, "H": 128},
    "selective_scan": {"N": 2, "T": 256, "D": 256, "S": 16},
    "gated_linear_attention": {"...": 8, "T": 256, "K": 32, "V": 32},
    "delta_rule": {"...": 8, "T": 256, "K": 32, "V": 32},
    "groupnorm": {"N": 16, "K": 32, "...": (32, 32)},
    "instancenorm": {"N": 16, "C": 64, "...": (32, 32)},
    "rotary": {"...": 16, "T": 512, "D": 64},
}
"""About a million elements in the largest array. Any other formula has two axes of 1024."""
CONSTANTS = TESTED | {
    "avg_pool2d": {"kernel_size": 2, "stride": 2},
    "max_pool2d": {"kernel_size": 2, "stride": 2},
    "conv1d": {"padding": 1},
    "conv2d": {"padding": 1},
}
"""Windows as networks commonly have them."""
RANGES = {
    "bilinear_sample": {"grid": (-1, 1)},
    "contrastive_loss": dict.fromkeys("ab", (-0.15, 0.15)),
    "cumprod": {"x": (0.9, 1.1)},
    "delta_rule": {"k": (-0.3, 0.3), "beta": (0, 1)},
    "gated_linear_attention": {"g": (-1, 0)},
    "gaussian_nll": {"var": (0.5, 2)},
    "multivariate_gaussian_nll": {"diagonal": (0.5, 2)},
    "selective_scan": {"A": (-1, 0), "step": (0, 1)},
    **{name: dict.fromkeys(["weight_ih", "weight_hh"], (-0.09, 0.09)) for name in ("rnn", "gru", "lstm")},
}
"""Uniform, where normal values would overflow, be chaotic or miss the image."""


def closed_form(dy: Any, x: Any, gamma: Any, beta: Any) -> Any:
    """The textbook claim about batch norm, typed straight in."""
    n = len(x)
    mu = np.sum(x, axis=0) / n
    var = np.sum((x - mu) ** 2, axis=0) / n
    dx = (
        gamma / n * (var + EPS) ** -0.5
        * (n * dy - np.sum(dy, axis=0) - (x - mu) / (var + EPS) * np.sum(dy * (x - mu), axis=0))
    )  # fmt: skip
    return dx, np.sum(dy * (x - mu), axis=0) * (var + EPS) ** -0.5, np.sum(dy, axis=0)


def careful_batchnorm(dy: Any, x: Any, gamma: Any, beta: Any) -> Any:
    centred = x - x.mean(axis=0)
    rstd = 1 / np.sqrt((centred * centred).mean(axis=0) + EPS)
    xhat = centred * rstd
    dgamma, dbeta = (dy * xhat).sum(axis=0), dy.sum(axis=0)
    return gamma * rstd * (dy - dbeta / len(x) - xhat * (dgamma / len(x))), dgamma, dbeta


def careful_layernorm(dy: Any, x: Any, gamma: Any, beta: Any) -> Any:
    centred = x - x.mean(axis=1, keepdims=True)
    rstd = 1 / np.sqrt((centred * centred).mean(axis=1, keepdims=True) + EPS)
    xhat, g = centred * rstd, dy * gamma
    dx = rstd * (g - g.mean(axis=1, keepdims=True) - xhat * (g * xhat).mean(axis=1, keepdims=True))
    return dx, (dy * xhat).sum(axis=0), dy.sum(axis=0)


def careful_rmsnorm(dy: Any, x: Any, weight: Any) -> Any:
    rstd = 1 / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-6)
    xhat, g = x * rstd, dy * weight
    return rstd * (g - xhat * (g * xhat).mean(axis=1, keepdims=True)), (dy * xhat).sum(axis=0)


def cell_loop(cell: Callable[..., Any]) -> Callable[..., Any]:
    """A recurrent layer as a loop under autograd. The product with the input is done for all steps at once."""

    def layer(x: Any, *rest: Any) -> Any:
        *starts, weight_ih, weight_hh, bias_ih, bias_hh = rest
        state, rows = [each[0] for each in starts], []
        for drive in torch.nn.functional.linear(x, weight_ih, bias_ih).unbind():
            state = cell(drive, torch.addmm(bias_hh, state[0], weight_hh.T), *state)
            rows.append(state[0])
        return torch.stack(rows), *(each[None] for each in state)

    return layer


def gru_cell(drive: Any, recalled: Any, h: Any) -> Any:
    (a_r, a_u, a_g), (b_r, b_u, b_g) = drive.chunk(3, 1), recalled.chunk(3, 1)
    return [torch.lerp((a_g + (a_r + b_r).sigmoid() * b_g).tanh(), h, (a_u + b_u).sigmoid())]


def lstm_cell(drive: Any, recalled: Any, h: Any, c: Any) -> Any:
    i, f, g, o = (drive + recalled).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return [o.sigmoid() * c.tanh(), c]


def product_loop(x: Any) -> Any:
    return torch.stack(list(itertools.accumulate(x.unbind(-1), torch.mul)), -1)


LOOPS = {
    "rnn": cell_loop(lambda drive, recalled, h: [(drive + recalled).tanh()]),
    "gru": cell_loop(gru_cell),
    "lstm": cell_loop(lstm_cell),
    "cumprod": product_loop,
    **{name: LAYERS[name] for name in ("selective_scan", "gated_linear_attention", "delta_rule")},
}
NARROW = {"T": 1024, "N": 4, "...": 4, "D": 32, "H": 32, "S": 16, "K": 16, "V": 16}
"""A long sequence with a small state."""


def example(name: str, sizes: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """Cotangents and arguments."""
    derivation, random = gp.derive(name, **CONSTANTS.get(name, {})), np.random.default_rng(0)
    shapes = derivation.shapes(sizes)
    arguments = []
    for argument in derivation.arguments:
        shape = shapes[argument.name]
        if argument.kind == "index":
            arguments.append(random.integers(derivation.choices(argument.name, sizes)[0], size=shape))
        elif argument.name in RANGES.get(name, {}):
            arguments.append(random.uniform(*RANGES[name][argument.name], shape))
        elif derivation.domain(argument.name).low == 0:
            arguments.append(random.random(shape))
        else:
            arguments.append(random.standard_normal(shape))
    return [random.standard_normal(shapes[output]) for output in derivation.outputs], arguments


def through_torch(
    layer: Callable[..., Any], name: str, cotangents: list[Any], arguments: list[Any]
) -> Callable[[], Any]:
    tensors, seeds = [list(map(torch.as_tensor, arrays)) for arrays in (arguments, cotangents)]
    inputs = [tensors[n].requires_grad_() for n in gp.derive(name).backward.gradients_for]
    return lambda: torch.autograd.grad(layer(*tensors, **CONSTANTS.get(name, {})), inputs, seeds)


def compare(
    name: str, sizes: dict[str, Any], peer: Callable[..., Callable[[], Any]], rounds: int, dtype: str = "float64"
) -> float:
    """Print and return the peer's time over ours. Both sides must first agree; then they take turns."""
    cotangents, arguments = (
        [x.astype(dtype) if x.dtype.kind == "f" else x for x in each] for each in example(name, sizes)
    )
    backward = gp.derive(name).backward
    sides = partial(backward, *cotangents, *arguments, **CONSTANTS.get(name, {})), peer(cotangents, arguments)
    for ours, theirs in zip(*(side() for side in sides), strict=True):
        np.testing.assert_allclose(
            ours, np.asarray(theirs), rtol=1e-7, atol=1e-9 if dtype == "float64" else 1e-4 * abs(ours).max()
        )
    times: tuple[list[float], ...] = [], []
    for _ in range(rounds):
        for side, seconds in zip(sides, times, strict=True):
            side()
            start = time.process_time()
            side()
            seconds.append(time.process_time() - start)
    ours, theirs = map(statistics.median, times)
    shape = "x".join(map(str, max((array.shape for array in arguments), key=np.prod)))
    print(f"  {name:22}{shape:>14}{ours * 1e3:9.2f} ms{theirs * 1e3:9.2f} ms{theirs / ours:7.2f}x", flush=True)
    return theirs / ours


def against_numpy(name: str, function: Callable[..., Any], shapes: list[tuple[int, int]]) -> None:
    for shape in shapes:
        rounds = 9 if shape[0] >= 1024 else 99
        sizes = dict(zip(gp.derive(name).size_names, shape, strict=True))
        compare(name, sizes, lambda cotangents, arguments: partial(function, *cotangents, *arguments), rounds)


def usual_sizes(name: str) -> dict[str, Any]:
    free = gp.derive(name).size_names
    return SIZES.get(name) or dict.fromkeys(free, 1024 if free[1:] else (1024, 1024))


def against_loops(names: list[str]) -> None:
    for dtype, is_narrow in itertools.product(["float32", "float64"], [True, False]):
        print(f"The same loop under autograd, {dtype}, {'narrow' if is_narrow else 'wide'}")
        for name in names:
            compare(
                name, NARROW if is_narrow else usual_sizes(name), partial(through_torch, LOOPS[name], name), 5, dtype
            )


def against_torch(names: list[str]) -> None:
    print("torch, forward and backward")
    ratios = {name: compare(name, usual_sizes(name), partial(through_torch, LAYERS[name], name), 5) for name in names}
    slower = [f"{name} {ratio:.2f}x" for name, ratio in sorted(ratios.items(), key=lambda item: item[1]) if ratio < 1]
    print(f"Geometric mean {statistics.geometric_mean(ratios.values()):.2f}x. Slower: {', '.join(slower) or 'none'}.")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("Columns: generated, peer, speed-up.")
    if not sys.argv[1:]:
        print("The closed form of batch norm, typed straight in")
        against_numpy("batchnorm", closed_form, [(128, 256), (300, 500), (1024, 1024), (4096, 1024)])
        print("Careful textbook NumPy")
        for careful in careful_batchnorm, careful_layernorm, careful_rmsnorm:
            against_numpy(careful.__name__.removeprefix("careful_"), careful, [(1024, 1024), (3000, 768), (4096, 2048)])
    chosen = sys.argv[1:] or list(LAYERS)
    against_torch(chosen)
    if scans := [name for name in LOOPS if name in chosen]:
        against_loops(scans)
