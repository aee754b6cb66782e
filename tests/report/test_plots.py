import numpy as np
import pytest

import gradproof as gp


def panels(source):
    (figure,) = gp.derive(source).document.figures
    return {panel.title: panel for panel in figure.picture.panels}


def assert_draws(panel, function):
    for curve in panel.curves:
        xs, ys = np.array(curve).T
        between = np.linspace(xs[0], xs[-1], 50)
        np.testing.assert_allclose(np.interp(between, xs, ys), function(between), atol=0.01)
    assert panel.curves


def test_the_stochastic_binarizer_shows_its_mean_and_variance():
    found = panels("binary_stochastic")
    assert_draws(found["true derivative"], lambda w: 0)
    assert_draws(found["declared derivative"], lambda w: 1)
    assert_draws(found["mean"], lambda w: w.clip(-1, 1))
    assert_draws(found["variance"], lambda w: 1 - w.clip(-1, 1) ** 2)


def test_a_jump_is_not_bridged_and_its_value_is_marked():
    value = panels("binary_deterministic")["value"]
    assert [{y for _, y in curve} for curve in value.curves] == [{-1}, {1}]
    assert value.dots == [(0, 1)]


def test_a_smooth_function_has_one_curve_and_no_declared_derivative():
    found = panels("input x\noutput y = tanh(3 * x)")
    assert list(found) == ["value", "true derivative"]
    assert len(found["value"].curves) == 1
    assert_draws(found["true derivative"], lambda x: 3 / np.cosh(3 * x) ** 2)


def test_a_surrogate_within_a_layer_is_plotted():
    assert_draws(panels("binary_linear")["declared derivative"], lambda w: 1)


def test_a_surrogate_in_a_recurrence_is_plotted_against_the_state():
    text = "input x[T]\nu[t] = x[t] - where(t > 0, s[t - 1], 0)\noutput s[t] = surrogate(sign(u[t] - 1), u[t]^2)"
    assert_draws(panels(text)["declared derivative"], lambda u: 2 * u)
    assert panels(text)["value"].dots == [(1, 0)]


def test_a_recurrence_has_no_plot():
    assert gp.derive("input x[T]\noutput h[t] = x[t] + where(t > 0, h[t - 1], 0)").document.figures == []


@pytest.mark.parametrize("body", ["1 / x[i]", "log(x[i])", "exp(exp(exp(x[i])))", "sqrt(-1 - x[i]^2)"])
def test_poles_and_undefined_stretches_stay_within_the_frame(body):
    for panel in panels(f"input x[N]\noutput y[i] = {body}").values():
        assert all(panel.y.low <= y <= panel.y.high for curve in panel.curves for _, y in curve)


def test_a_fixed_argument_keeps_to_its_domain():
    found = panels("input x[N], a\nassume 0 < a < 1\noutput y[i] = a * x[i]")
    assert_draws(found["true derivative"], lambda x: 0.5)


def test_the_window_keeps_to_the_domain():
    (figure,) = gp.derive("input x[N]\nassume x > 20\noutput y[i] = log(x[i] - 20)").document.figures
    assert figure.picture.x.low == 20


@pytest.mark.parametrize("body", ["x[i] * i", "x[i] / N", "x[i] / sum(j, x[j])", "x[N - 1 - i]", "x[i] * w[i]"])
def test_what_is_no_function_of_one_entry_has_no_plot(body):
    assert gp.derive(f"input x[N], w[N]\noutput y[i in N] = {body}").document.figures == []
