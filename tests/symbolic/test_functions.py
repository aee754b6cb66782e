"""Products, matrix functions, special functions and computed subscripts, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradproof as gp
from tests.symbolic.oracle import assert_agrees, example

SCALARS = ["log1p", "expm1", "tan", "asin", "acos", "atan", "sinh", "cosh", "lgamma", "digamma"]


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def test_each_scalar_function_is_torchs():
    calls = [f"{name}(x[i])" for name in SCALARS] + [f"polygamma({n}, x[i])" for n in (0, 1, 4)] + ["atan2(x[i], z[i])"]
    derivation = gp.derive("input x[N], z[N]\n" + "\n".join(f"output y{n}[i] = {c}" for n, c in enumerate(calls)))

    def truth(x, z):
        return *(getattr(torch, name)(x) for name in SCALARS), *(x.polygamma(n) for n in (0, 1, 4)), x.atan2(z)

    # torch's own trigamma is good to 1e-9.
    assert_agrees(derivation, truth, [tensor([0.3, -0.6, 0.9, -0.2]), tensor([1, 2, -3, -0.5])], tolerance=1e-8)


def test_atan2_is_flat_at_the_origin():
    derivation = gp.derive("input a, b\noutput y = atan2(a, b)")
    assert derivation.backward(1.0, 0.0, 0.0) == derivation.double_backward(1.0, 1.0, 1.0, 0.0, 0.0)[1:] == (0, 0)


def test_a_product_is_right_at_zeros():
    x = tensor([[2, 3, -1, 5], [0, 3, -1, 5], [0, 3, 0, 5], [0, 0, 0, 5], [0, 0, 0, 0]])
    derivation = gp.derive("input x[N, K]\noutput y[n] = prod(k, x[n, k])")
    assert_agrees(derivation, lambda x: x[:, 0] * x[:, 1] * x[:, 2] * x[:, 3], [x])
    both = gp.derive("input x[N, K]\noutput y = prod(n, k, x[n, k])")
    assert_agrees(both, lambda x: x[0, 0] * x[0, 1] * x[1, 0] * x[1, 1], [tensor([[0, 2], [3, 0]])])
    np.testing.assert_array_equal(derivation.forward(np.ones((2, 0))), [1, 1])


def kalman(q):
    steps = [q[0]]
    for each in q[1:]:
        steps.append(torch.linalg.inv(steps[-1]) + each)
    return torch.stack(steps)


MATRICES = {
    "logdet": ("input A[B, N, N]\noutput y[b] = logdet(p, q, A[b, p, q])", lambda a: a.slogdet()[1]),
    "inv": ("input A[..., N, N]\noutput y[..., i, j] = inv(p, q, A[..., p, q])[i, j]", torch.linalg.inv),
    "subscripts named as the bound indices": (
        "input A[N, N]\noutput y[i, j] = inv(i, j, A[i, j])[j, i]",
        lambda a: torch.linalg.inv(a).T,
    ),
    "a solve": (
        "input A[N, N], b[N]\noutput y[i] = sum(j, inv(p, q, A[q, p] + 3 * delta(p, q))[i, j] * b[j])",
        lambda a, b: torch.linalg.solve(a.T + 3 * torch.eye(3), b),
    ),
    "a matrix that lacks an index": (
        "input u[N]\noutput y = logdet(p, q, where(p == q, 2, 1) * u[p]) + inv(p, q, delta(p, q) + u[q])[0, N - 1]",
        lambda u: ((1 + torch.eye(3)) * u[:, None]).slogdet()[1] + torch.linalg.inv(torch.eye(3) + u)[0, 2],
    ),
    "a block": (
        "input A[N, N]\noutput y = sum(i, inv(p in 2, q, A[p + 1, q + 1])[i, i])",
        lambda a: torch.linalg.inv(a[1:, 1:]).trace(),
    ),
    "a recurrence": (
        "input Q[T, N, N]\noutput P[t, i, j] = Q[t, i, j] + where(t > 0, inv(p, q, P[t - 1, p, q])[i, j], 0)",
        kalman,
    ),
}


@pytest.mark.parametrize(("text", "truth"), MATRICES.values(), ids=MATRICES)
def test_a_matrix_need_not_be_symmetric_or_positive(text, truth):
    derivation = gp.derive(text)
    assert_agrees(derivation, truth, example(derivation), tolerance=1e-8)


CORNERS = """input U[C, H, W], x[P], y[P]
a[p] = x[p] - floor(x[p])
b[p] = y[p] - floor(y[p])
left[p] = floor(x[p])
row[c, h, p] = (1 - a[p]) * U[c, h, left[p]] + a[p] * U[c, h, floor(x[p]) + 1]
output V[c, p] = (1 - b[p]) * row[c, floor(y[p]), p] + b[p] * row[c, floor(y[p]) + 1, p]"""


def test_bilinear_sampling_is_grid_sample():
    derivation, x, y = gp.derive(CORNERS), tensor([0.25, 2.5, 0.75]), tensor([1.5, 0.125, 1.25])
    given = [torch.randn(2, 3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)), x, y]
    u, x, y = (each.requires_grad_() for each in given)
    grid = torch.stack([x / 1.5 - 1, y - 1], 1)[None, None]
    ours, truth = derivation.apply(*given), F.grid_sample(u[None], grid, align_corners=True)[0, :, 0]
    torch.testing.assert_close(ours, truth)
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), given) for each in (ours, truth)))


def test_a_definition_may_be_both_a_subscript_and_a_value():
    derivation = gp.derive("""input U[W], x[P]
        k[p] = clip(floor(x[p]), 0, W - 2)
        output y[p] = (k[p] + 1 - x[p]) * U[k[p]] + (x[p] - k[p]) * U[k[p] + 1]""")

    def truth(u, x):
        k = x.floor().clamp(0, len(u) - 2).long()
        return torch.lerp(u[k], u[k + 1], x - k)

    assert_agrees(derivation, truth, example(derivation))
    assert "floor(k" not in derivation.closed_form("U")


LOOKUPS = {
    "clip(round(scale * x[p]), 0, K - 1)": lambda x, w: (1.5 * x).round().clamp(0, 3),
    "sum(k, where(w[k] < x[p], 1, 0)) * where(x[p] < amax(k, w[k]), 1, 0)": lambda x, w: (
        (w < x[:, None]).sum(1) * (x < w.max())
    ),
    "min(floor(surrogate(abs(x[p]), 5 * x[p])), 1) + 2": lambda x, w: x.abs().floor().clamp(max=1) + 2,
}


@pytest.mark.parametrize("subscript", LOOKUPS)
def test_no_gradient_passes_through_a_subscript(subscript):
    derivation = gp.derive(f"input x[P], w[K]\nconst scale = 1.5\noutput y[p] = x[p] * w[{subscript}]^2")
    assert_agrees(derivation, lambda x, w: x * w[LOOKUPS[subscript](x, w).long()] ** 2, example(derivation))


def test_a_computed_subscript_off_its_axis_reads_nan():
    derivation = gp.derive("input x[P], w[K]\noutput y[p] = w[floor(x[p])]")
    x = np.array([1.5, -0.5, 2, np.nan, np.inf, 1e30])
    np.testing.assert_array_equal(derivation.forward(x, np.array([3.0, 4])), [4, *[np.nan] * 5])


@pytest.mark.parametrize(
    ("subscript", "is_whole"),
    [("floor(p / c)", True), ("floor(x[p] / c)", False), ("floor(x[p]) + c", True), ("floor(x[p + c])", True)],
)
def test_a_constant_beside_a_value_is_no_size(subscript, is_whole):
    text = f"input x[N], w[K]\nconst c = 2\noutput y[p in N] = where(p < 1, w[{subscript}], 0)\np = 1"
    assert isinstance(gp.derive(text).constants["c"], int) == is_whole


def test_a_real_constant_may_scale_an_index():
    derivation = gp.derive("input x[N]\nconst scale = 0.5\noutput y[i in N] = x[floor(scale * i)]")
    x = np.array([1.0, 2, 4, 8])
    assert derivation.forward(x, scale=0.75).tolist() == [1, 1, 2, 4]
    assert derivation.backward(x, x)[0].tolist() == [3, 12, 0, 0]
