"""Recurrences and their derivatives, against plain loops under torch autograd."""

import re
import tracemalloc

import numpy as np
import pytest
import torch

import gradproof as gp
from tests.symbolic.oracle import assert_agrees, example


def scanned(step, start, count, backwards=False):
    rows, state = {}, start
    for t in reversed(range(count)) if backwards else range(count):
        rows[t] = state = step(t, state)
    return torch.stack([rows[t] for t in range(count)])


def two_back(x, w):
    rows = []
    for t in range(len(x)):
        rows.append(x[t] + (rows[-1].tanh() if t else 0) + w * (rows[-2] if t > 1 else x[t] ** 2))
    return torch.stack(rows)


def leapfrog(force, k):
    q, p, rows = 1, 0, []
    for t in range(len(force)):
        p = p + force[t] - k * q
        rows.append(q := q + p.tanh())
    return torch.stack(rows), p


def both_ways(x, w):
    ahead = scanned(lambda t, h: (x[t] + w * h).tanh(), 0, len(x))
    return scanned(lambda t, h: ahead[t] * (h + 1).sigmoid(), 0 * w, len(x), backwards=True)


def chain(emit, move):
    def step(t, alpha):
        return emit[t] + (alpha[:, None] + move).logsumexp(0) if t else emit[0]

    return scanned(step, None, len(emit))[-1].logsumexp(0)


def padded(x, u, length):
    def step(t, h):
        is_on = (t < length)[:, None]
        return torch.where(is_on, (torch.where(is_on, x[:, t], 1).sqrt() + h @ u).tanh(), h)

    return scanned(step, x.new_zeros(len(x), len(u)), x.shape[1])[-1]


PADDED = """input x[N, T, D], u[D, D]
index length[N] in T
assume x > 0
before[n, t, j] = where(t > 0, h[n, t - 1, j], 0)
cell[n, t, k] = tanh(sqrt(x[n, t, k]) + sum(j, before[n, t, j] * u[j, k]))
h[n, t, k] = where(t < length[n], cell[n, t, k], before[n, t, k])
output y[n, k] = h[n, T - 1, k]"""

CASES = {
    "linear, with a start": (
        "input a[T, D], x[T, D], start[D]\nh[t, k] = a[t, k] * where(t > 0, h[t - 1, k], start[k]) + x[t, k]\n"
        "output y[t, k] = h[t, k]",
        lambda a, x, start: scanned(lambda t, h: a[t] * h + x[t], start, len(x)),
    ),
    "an output, backwards, along the last axis": (
        "input x[D, T], u[D, D]\noutput h[k, t] = tanh(x[k, t] + sum(j, where(t == T - 1, 0, h[j, t + 1]) * u[j, k]))",
        lambda x, u: scanned(lambda t, h: (x[:, t] + h @ u).tanh(), 0 * u[0], x.shape[1], backwards=True).T,
    ),
    "two steps back": (
        "input x[T], w\noutput h[t] = x[t] + where(t != 0, tanh(h[t - 1]), 0) + w * where(t >= 2, h[t - 2], x[t]^2)",
        two_back,
    ),
    "mutual, and out of order": (
        "input force[T], k\noutput q[t] = before[t] + tanh(p[t])\nbefore[t] = where(0 < t, q[t - 1], 1)\n"
        "p[t] = where(t > 0, p[t - 1], 0) + force[t] - k * before[t]\noutput last = p[T - 1]",
        leapfrog,
    ),
    "one upon another": (
        "input x[T, D], w[D]\nf[t, k] = tanh(x[t, k] + w[k] * where(t > 0, f[t - 1, k], 0))\n"
        "output b[t, k] = f[t, k] * sigmoid(where(t + 1 < T, b[t + 1, k], 0) + 1)",
        both_ways,
    ),
    "one step more than the input, and the step as a number": (
        "input x[T, D]\noutput h[t in T + 1, k] = where(t > 0, h[t - 1, k] + (x[t - 1, k]^2 - h[t - 1, k]) / t, 0)",
        lambda x: scanned(lambda t, h: h + (x[t - 1] ** 2 - h) / t if t else h, 0 * x[0], len(x) + 1),
    ),
    "a shift along another axis too": (
        "input x[T, D]\noutput h[t, k] = x[t, k] * where(t > 0, where(k > 0, h[t - 1, k - 1], h[t - 1, D - 1]), 1)",
        lambda x: scanned(lambda t, h: x[t] * h.roll(1), torch.ones_like(x[0]), len(x)),
    ),
    "the step as a second subscript": (
        "input x[T, T]\noutput h[t, k] = sin(x[t, k] + where(t > 0, h[t - 1, t], 0))",
        lambda x: scanned(lambda t, h: (x[t] + h[t]).sin(), 0 * x[0], len(x)),
    ),
    "a gather in each step": (
        "input x[T, D]\nindex source[T, D] in D\n"
        "output h[t, k] = cos(x[t, k]) * where(t > 0, h[t - 1, source[t, k]] + 1, 1)",
        lambda x, source: scanned(lambda t, h: x[t].cos() * (h[source[t]] + 1), 0 * x[0], len(x)),
    ),
    "logarithms of sums of exponentials": (
        "input emit[T, K], move[K, K]\n"
        "alpha[t, k] = emit[t, k] + where(t > 0, log(sum(j, exp(alpha[t - 1, j] + move[j, k]))), 0)\n"
        "output z = log(sum(k, exp(alpha[T - 1, k])))",
        chain,
    ),
    "a stop between steps": (
        "input x[T]\noutput h[t] = x[t] * (1 + where(t > 0, stop(h[t - 1]), 0))",
        lambda x: scanned(lambda t, h: x[t] * (1 + h.detach()), 0 * x[0], len(x)),
    ),
    "sequences of several lengths": (PADDED, padded),
}


@pytest.mark.parametrize("name", CASES)
def test_every_derivative_is_that_of_the_loop(name):
    text, loop = CASES[name]
    derivation = gp.derive(text)
    for steps in 1, 5:
        assert_agrees(derivation, loop, example(derivation, T=steps))


def test_padding_that_no_step_reads_may_be_nan():
    derivation = gp.derive(PADDED)
    x, u, length = example(derivation, T=6)
    x[torch.arange(6) >= length[:, None]] = torch.nan
    assert x.isnan().any()
    assert_agrees(derivation, padded, [x, u, length])


def test_a_step_after_the_last_one_read_may_be_nan():
    derivation = gp.derive("input x[T], w\nh[t] = sqrt(x[t]) * w * where(t > 0, h[t - 1], 1)\noutput y = h[1]")
    dx, dw = derivation.backward(1.0, np.array([4.0, 9, -1, np.nan]), 2.0)
    np.testing.assert_allclose([*dx, dw], [3, 4 / 3, 0, 0, 24])


def test_logarithms_do_not_overflow_within_a_step():
    text, loop = CASES["logarithms of sums of exponentials"]
    assert_agrees(derivation := gp.derive(text), loop, [500 * each for each in example(derivation)], tolerance=1e-8)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_an_empty_axis(shape):
    derivation = gp.derive(CASES["linear, with a start"][0])
    arguments = [torch.ones(each, requires_grad=True) for each in (shape, shape, shape[1:])]
    found = torch.autograd.grad(derivation.apply(*arguments).sum(), arguments)
    in_numpy = derivation.backward(np.ones(shape), *(each.detach().numpy() for each in arguments))
    for argument, *gradients in zip(arguments, found, in_numpy, strict=True):
        assert all(each.shape == argument.shape and not each.any() for each in gradients)


def test_under_vmap():
    text, loop = CASES["linear, with a start"]
    a, x, start = example(derivation := gp.derive(text))
    starts = torch.stack([start, 2 * start])

    def each_gradient(layer):
        return torch.func.vmap(torch.func.grad(lambda start: layer(a, x, start).sin().sum()))(starts)

    torch.testing.assert_close(each_gradient(derivation.apply), each_gradient(loop))


def test_memory_is_a_few_times_the_states():
    derivation, x = gp.derive(CASES["linear, with a start"][0]), np.full((4000, 16), 0.5)
    derivation.backward(x[:2], x[:2], x[:2], x[0])
    tracemalloc.start()
    derivation.backward(x, x, x, x[0])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * x.nbytes


def test_check_holds_a_layer_against_a_recurrence():
    def backward(dy, a, x, start):
        da, dx, dstart = derivation.backward(dy, a, x, start)
        return da, dx, dstart * 0

    derivation = gp.derive(CASES["linear, with a start"][0])
    with pytest.raises(gp.GradientError, match="dstart is wrong"):
        gp.check(gp.from_numpy(derivation.forward, backward), *example(derivation), against=derivation)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "a[t] = b[t] + x[t]\noutput b[t] = a[t] + where(t > 0, b[t - 1], 0)",
            r"a\[t\] reads b\[t\], b\[t\] reads a\[t\]",
        ),
        ("output h[t] = x[t] + where(t > 0, h[t - 1], h[t + 1])", "no one index steps"),
        ("output h[t] = x[t] + sum(s, where(s < t, h[s], 0))", r"no one index steps.*reads h\[s\]"),
        ("output h[t] = x[t] + sum(t, where(t > 0, h[t - 1] * x[t], 0))", "no one index steps"),
        ("output h[t] = x[t] + h[t - 1]", "leaves its axis"),
        ("output h[t] = x[t] + h[t] - h[t]", "a circle within one step"),
    ],
)
def test_what_cannot_be_stepped_through_is_refused(text, message):
    with pytest.raises(gp.FormulaError, match=message):
        gp.derive(f"input x[T]\n{text}")


def test_the_step_index_may_have_a_name_that_the_loop_wants():
    text = "input x[T]\nh[t] = x[t] * where(t > 1, h[t - 1], t) + t * where(t > 0, h[t - 1], 1)\noutput y[t] = h[t]"
    plain, renamed, x = gp.derive(text), gp.derive(re.sub(r"\bt\b", "h_before", text)), np.arange(2.0, 6.0)
    np.testing.assert_array_equal(renamed.forward(x), plain.forward(x))
    np.testing.assert_array_equal(renamed.backward(x, x), plain.backward(x, x))


def test_noise_in_a_recurrence_has_a_report_and_an_expectation_can_be_refuted():
    derivation = gp.derive("input p[T]\nnoise u[T]\noutput h[t] = where(t > 0, h[t - 1], 0) + u[t] * p[t]")
    assert "dp[t] = " in derivation.report()
    assert derivation.prove("expect(h[0]) = p[0]").status == "refuted"
