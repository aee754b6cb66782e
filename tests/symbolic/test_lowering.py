"""Each special form of generated code against the same formula written out plainly in torch."""

import numpy as np
import pytest
import torch

import gradproof as gp
from tests.symbolic.oracle import as_tuple, peak_bytes


def assert_same(text, plain, *arguments, **constants):
    """Values and gradients in both spellings, under vmap too, and second order in NumPy."""
    derivation, tensors = gp.derive(text), [torch.tensor(each, requires_grad=True) for each in arguments]
    expected = plain(*tensors, **constants)
    dy = torch.linspace(-1, 2, expected.numel(), dtype=torch.float64).reshape(expected.shape)
    gradients = torch.autograd.grad(expected, tensors, dy, create_graph=True)
    second = torch.autograd.grad(sum(each.sum() for each in gradients) + 0 * expected.sum(), tensors)

    def layer(*tensors):
        output, backward = torch.func.vjp(lambda *each: derivation.apply(*each, **constants), *tensors)
        return output, *backward(dy)

    mapped = torch.vmap(layer, (0, *[None] * len(tensors[1:])))(tensors[0][None], *tensors[1:])
    in_numpy = derivation.forward(*arguments, **constants), *derivation.backward(dy.numpy(), *arguments, **constants)
    in_second = derivation.double_backward(*map(np.ones_like, arguments), dy.numpy(), *arguments, **constants)[1:]
    found = [*in_numpy, *(each[0] for each in mapped), *as_tuple(in_second)]
    for ours, theirs in zip(found, [*[expected, *gradients] * 2, *second], strict=True):
        torch.testing.assert_close(torch.as_tensor(ours), theirs, rtol=1e-9, atol=1e-11)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


@pytest.mark.parametrize("zeros", [0, 1, 2])
def test_a_product_is_right_at_zeros(zeros):
    x = normal(2, 3, 2)
    x[0, :zeros, 0] = 0
    text = "input x[A, N, B]\noutput y[n] = prod(a, b, x[a, n, b]) + sum(a, b, prod(m, x[a, m, b]))"
    assert_same(
        text, lambda x: x[0, :, 0] * x[0, :, 1] * x[1, :, 0] * x[1, :, 1] + (x[:, 0] * x[:, 1] * x[:, 2]).sum(), x
    )


def test_matrix_functions_take_any_layout():
    text = "input S[D, N, D]\noutput y[n, i] = logdet(p, q, S[p, n, q]) * inv(p, q, S[q, n, p])[i, 0]"
    assert_same(
        text, lambda S: S.movedim(1, 0).slogdet()[1][:, None] * S.movedim(1, 0).inverse()[:, 0], normal(3, 2, 3)
    )


@pytest.mark.parametrize("bad", [0, np.nan, np.inf])
def test_a_matrix_without_an_inverse_spoils_only_its_own_entries(bad):
    S, head = np.stack([2 * np.eye(2), [[1, bad], [0, bad]]]), "input S[N, D, D]\noutput y[n] = "
    value = "logdet(p, q, S[n, p, q]) + inv(p, q, S[n, p, q])[0, 0]"
    bare, hidden = gp.derive(head + value), gp.derive(f"{head}where(n < 1, {value}, 0)")
    for y in bare.forward(S), bare.apply(torch.tensor(S)).numpy():
        np.testing.assert_allclose(y, [np.log(4) + 0.5, np.nan])
    np.testing.assert_allclose(hidden.backward(np.ones(2), S)[0], [np.diag([0.25, 0.5]), np.zeros((2, 2))])


def test_a_computed_subscript_gathers_and_scatters():
    text = "input U[C, H], x[P]\noutput y[c, p] = x[p] * U[c, floor(x[p]) + 1] * U[c, clip(floor(3 * x[p]), 0, H - 1)]"

    def plain(U, x):
        return x * U[:, x.floor().long() + 1] * U[:, (3 * x).floor().long().clamp(0, 3)]

    assert_same(text, plain, normal(2, 4), np.array([-0.5, 0.4, 2.5, 0.7]))
    U, x = np.ones((1, 4)), np.array([np.nan, np.inf, -1e30, 3.5, -1.5, 2])
    for y in gp.derive(text).forward(U, x), gp.derive(text).apply(torch.tensor(U), torch.tensor(x)).numpy():
        np.testing.assert_equal(y, [[np.nan] * 5 + [2]])


CONDITIONS = {
    "s <= t": lambda s, t, c: s <= t,
    "s < t - P": lambda s, t, c: s < t - c["P"],
    "s > S * t": lambda s, t, c: s > c["S"] * t,
    "t + s >= 3": lambda s, t, c: t + s >= 3,
    "t - D < s <= t + P": lambda s, t, c: t - c["D"] < s <= t + c["P"],
    "t - R < s <= t": lambda s, t, c: t - c["R"] < s <= t,
    "t - R + 1 <= s < t + R": lambda s, t, c: t - c["R"] + 1 <= s < t + c["R"],
    "t < s < t + 3": lambda s, t, c: t < s < t + 3,
    "s > 1": lambda s, t, c: s > 1,
}
SUBSCRIPTS = ["S * t + D * s - P", "t - s", "P - S * t + s", "1000 * t + s", "t + 1", "s - 1"]


def draw(rng, *shapes):
    """Small whole numbers, so that sums are exact, and now and then one that is not finite."""
    values, weights = [-2, -1, 1, 2, 3, np.inf, np.nan], np.array([6, 6, 6, 6, 6, 1, 1]) / 32
    return [rng.choice(values, shape, p=weights) for shape in shapes]


def assert_matches_loops(text, place):
    """`y[n, t]` is the sum of `x[n, i] * w[f, j] * g[f, t]` over `f` and each `s` for which `place` gives `i, j`."""
    rng = np.random.default_rng(0)
    derivation = gp.derive(f"input x[N, H], w[F, K], g[F, T]\nconst S = 1\nconst D = 1\nconst P = 0, R = 1\n{text}")
    for _ in range(25):
        (N, F), (H, K, T) = rng.choice([0, 1, 2, 2, 2], 2), rng.integers(0, 7, 3)
        constants = {"S": int(rng.integers(1, 4)), "D": int(rng.integers(1, 4))}
        constants |= {"R": rng.choice([-1, 0, 1.5, 2, 3, np.inf]), "P": int(rng.integers(3))}
        dy, *arguments = x_w_g = draw(rng, (N, T), (N, H), (F, K), (F, T))
        expected = [np.zeros_like(each) for each in x_w_g]
        for n, f, t, s in np.ndindex(N, F, T, max(H, K)):
            if at := place(s, t, H, K, constants):
                places = (n, t), (n, at[0]), (f, at[1]), (f, t)
                factors = [array[each].item() for array, each in zip(x_w_g, places, strict=True)]
                for k, each in enumerate(places):
                    expected[k][each] = expected[k][each].item() + np.prod(factors[:k] + factors[k + 1 :]).item()
        tensors = [torch.tensor(each, requires_grad=True) for each in arguments]
        y = derivation.apply(*tensors, **constants)
        in_torch = [each.detach().numpy() for each in (y, *torch.autograd.grad(y, tensors, torch.tensor(dy)))]
        in_numpy = derivation.forward(*arguments, **constants), *derivation.backward(dy, *arguments, **constants)
        for found, truth in zip([*in_numpy, *in_torch], expected * 2, strict=True):
            # A factor may leave a sum, which changes what kind of non-finite number comes of it.
            np.testing.assert_array_equal(*(np.where(np.isfinite(each), each, np.nan) for each in (found, truth)))


@pytest.mark.parametrize("test", CONDITIONS)
def test_a_bounded_sum_hides_what_is_outside_its_bounds(test):
    assert_matches_loops(
        f"output y[n, t] = sum(f, s, where({test}, where(K > 0, x[n, s] * w[f, 0] * g[f, t], 0), 0))",
        lambda s, t, H, K, constants: s < H and K and CONDITIONS[test](s, t, constants) and (s, 0),
    )


@pytest.mark.parametrize("subscript", SUBSCRIPTS)
def test_a_window_hides_what_is_off_its_axis(subscript):
    def place(s, t, H, K, constants):
        i = eval(subscript, {"s": s, "t": t, **constants})
        return s < K and 0 <= i < H and (i, s)

    term = f"where(0 <= {subscript} < H, x[n, {subscript}] * w[f, s] * g[f, t], 0)"
    assert_matches_loops(f"output y[n, t] = sum(f, s, {term})", place)


@pytest.mark.parametrize(("S", "P", "D"), [(1, 1, 1), (2, 2, 3)])
def test_a_convolution_is_torchs(S, P, D):
    i, j = "S * i + D * u - P", "S * j + D * v - P"
    text = f"""input x[N, C, H, W], w[F, C, U, V]
        const S = 1
        const P = 1
        const D = 1
        output y[n, f, i in floor((H + 2*P - D*(U - 1) - 1) / S) + 1, j in floor((W + 2*P - D*(V - 1) - 1) / S) + 1] = (
            sum(c, u, v, w[f, c, u, v] * where(0 <= {i} < H, where(0 <= {j} < W, x[n, c, {i}, {j}], 0), 0)))"""

    def plain(x, w, S, P, D):
        return torch.conv2d(x, w, None, S, P, D)

    assert_same(text, plain, normal(2, 3, 12, 13), normal(4, 3, 3, 2), S=S, P=P, D=D)


@pytest.mark.parametrize("test", ["s <= t", "s > t", "s < 2 * t - 1"])
@pytest.mark.parametrize(("name", "filler"), [("prod", 1), ("amax", 0), ("amin", 9)])
def test_a_running_product_or_extreme_is_right_at_zeros_and_ties(name, filler, test):
    x = np.random.default_rng(0).integers(-2, 3, (6, 5)).astype(float)
    shown = eval(test, {"s": torch.arange(5), "t": torch.arange(5)[:, None]})
    text = f"input x[N, T]\noutput y[n, t in T] = {name}(s, where({test}, x[n, s], {filler}))^2"
    assert_same(text, lambda x: getattr(torch.where(shown, x[:, None], filler), name)(-1) ** 2, x)


@pytest.mark.parametrize(("name", "filler"), [("sum", 0), ("prod", 1), ("amax", -9)])
def test_a_prefix_hides_the_nan_after_it(name, filler):
    derivation = gp.derive(f"input x[T]\noutput y[t in T] = {name}(s, where(s < t, x[s], {filler}))")
    clean, spoilt = (derivation.backward(np.ones(3), np.array([2, 3, last]))[0] for last in (1, np.nan))
    assert clean.tolist() == spoilt.tolist()


@pytest.mark.parametrize(
    "body",
    [
        "sum(s, where(s < t, x[s] * x[t], 0))",
        "sum(s, where(t - 3 < s <= t, x[s], 0))",
        "sum(s, where(t - R < s <= t, x[s], 0)) / sum(s in T, where(t - R < s <= t, 1, 0))",
        "sum(k in 3, where(t >= k, x[k] * x[t - k], 0))",
        "prod(s, where(s >= t, x[s], 1))",
        "amax(s, where(s <= t, x[s], -1e30))",
        "x[t] * prod(s, x[s])",
    ],
)
def test_memory_is_linear_in_the_length(body):
    derivation, x = gp.derive(f"input x[T]\nconst R = 3\noutput y[t in T] = {body}"), np.ones(1000)
    for function, arguments in (derivation.forward, [x]), (derivation.backward, [x, x]):
        function(*arguments)
        assert peak_bytes(function, *arguments) < 100 * x.nbytes


def test_a_long_prefix_sum_keeps_its_digits_in_float32():
    y = gp.derive("cumsum").forward(np.full(10**6, 0.1, np.float32))
    assert y[-1] == pytest.approx(1e5, rel=1e-6)
