"""Tensors wherever they are: in objects, in subclasses, closed over, or beside a parameter."""

import threading
from collections import UserDict
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import gradproof as gp
from tests.checking.layers import F32, F64, custom, randn, scaled, verdict
from tests.corpus.verdicts import result_of


def wrong_in(layer, *args, **options):
    return [name for name, found in result_of(layer, *args, **options).findings.items() if found.verdict == "fail"]


def sine(factor):
    return scaled(torch.sin, factor)


@dataclass(frozen=True, slots=True)
class Batch:
    h: torch.Tensor


class Encoding(dict):
    pass


class ByAttribute(dict):
    __getattr__ = dict.__getitem__


class Tangled:
    def __init__(self, h):
        self.lock, self.inner, self.itself = threading.Lock(), [SimpleNamespace(h=h)], self


HOLDERS = {
    "b.h": (Batch, lambda b: b.h),
    "b['h']": (lambda h: Encoding(h=h), lambda b: b["h"]),
    "b['g']": (lambda h: ByAttribute(g=h), lambda b: b.g),
    "b.data['h']": (lambda h: UserDict(h=h), lambda b: b["h"]),
    "b.inner[0].h": (Tangled, lambda b: b.itself.inner[0].h),
    "b[1].h": (lambda h: [2.0, Batch(h)], lambda b: b[1].h),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_tensor_in_an_object_is_judged_passed_or_returned(name):
    wrap, get = HOLDERS[name]
    x, held = randn(4, dtype=F32), wrap(h := randn(4, dtype=F32, seed=1))
    assert list(gp.check(lambda x, b: x * get(b).sin(), x, held).findings) == ["x", name]
    assert wrong_in(lambda x, b: x * sine(-1)(get(b)), x, held, against=lambda x, b: x * get(b).sin()) == [name]
    assert get(held) is h
    assert [verdict(lambda x, k=k: (x.cos(), wrap(sine(k)(x))), x) for k in (1, -1)] == ["pass", "fail"]


def test_a_distribution_is_an_argument_and_an_output():
    assert wrong_in(lambda x: torch.distributions.Normal(sine(2)(x), 1.0), randn(4)) == ["x"]
    normal = torch.distributions.Normal(randn(4), randn(4).exp())
    assert list(gp.check(lambda q: q.entropy() + q.mean, normal).findings) == ["q.loc", "q.scale"]


def test_an_object_that_cannot_be_copied_is_refused():
    class Stubborn(SimpleNamespace):
        def __deepcopy__(self, memo):
            return self

    with pytest.raises(gp.UsageError, match="b holds tensors but cannot be copied"):
        gp.check(lambda x, b: x * b.h, randn(3), Stubborn(h=randn(3)))


def test_what_the_layer_closes_over_is_judged_if_it_is_used():
    model = nn.ModuleList([nn.Linear(3, 2), nn.Linear(2, 2)])
    result = gp.check(lambda x: model[0](x), x := randn(4, 3, dtype=F32))
    assert list(result.findings) == ["x", "model.0.weight", "model.0.bias"] and not result.not_checked
    assert wrong_in(lambda x: x @ sine(2)(model[0].weight).T, x) == ["model.0.weight"]
    forgets = custom(F.linear, lambda dy, x, w: (dy @ w, None))
    assert wrong_in(lambda x: forgets(x, model[0].weight), x) == ["model.0.weight"]
    assert list(gp.check(lambda x: x @ model[0].weight.detach().T, x).not_checked) == ["the gradient of model.0.weight"]
    assert wrong_in(lambda x, net: x @ sine(2)(net.weight).T, x, model[0]) == ["net.weight"]
    assert list(gp.check(lambda x: model[0](x), x, wrt=["model.0.bias"]).findings) == ["model.0.bias"]
    assert verdict(lambda x: x @ sine(2)(model[0].weight).T, x, wrt=["x"]) == "pass"


def test_a_closed_over_result_is_a_variable_and_its_graph_is_left_alone():
    base = randn(6).requires_grad_()
    w = (base * 2).chunk(2)[0]
    assert list(gp.check(lambda x: x * w * base[:3], randn(3)).findings) == ["x", "base", "w"]
    assert wrong_in(lambda x: x * sine(2)(w), randn(3)) == ["w"]
    w.sum().backward()
    assert base.grad.tolist() == [2, 2, 2, 0, 0, 0]


def test_a_reference_may_take_what_the_layer_closes_over():
    w, x = randn(3, seed=1).requires_grad_(), randn(3)

    def layer(x):
        return x * sine(2)(w)

    assert wrong_in(layer, x, against=lambda x, w: x * w.sin()) == ["w"]
    a = randn(3, seed=2).requires_grad_()
    gp.check(lambda x: x * w + a, x, against=lambda x, w, a: x * w + a)
    assert list(gp.check(layer, x, against=lambda x: x * w.sin()).not_checked) == ["the gradient of w"]


def test_an_argument_beside_a_parameter_is_judged_unless_it_gets_no_gradient():
    x, w = randn(8, 3), nn.Parameter(randn(3, seed=1))
    assert wrong_in(lambda x, w: sine(2)(x) * w, x, w) == ["x"]
    masked = custom(torch.mul, lambda dy, mask, w: (None, (dy * mask).sum(0)))
    assert list(gp.check(masked, x, w).not_checked) == ["the gradient of arg0"]
    result = gp.check(lambda x, mean, var, w: F.batch_norm(x, mean, var, w), x, randn(3), randn(3).exp(), w, probes=[])
    assert list(result.findings) == ["x", "w"] and "the gradient of mean, var" in result.not_checked


class Pose(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("clone", "add", "sub", "mul", "to"), "only the layer may compute with it"
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    def __mul__(self, points):
        return self[..., 3:].exp() * points * self.unit + self[..., :3]


@pytest.mark.parametrize("dtype", [F64, F32], ids=str)
def test_a_subclass_keeps_its_type_and_attributes_for_the_layer_alone(dtype):
    pose, points = randn(2, 4, dtype=dtype).as_subclass(Pose), randn(2, 3, dtype=dtype)
    pose.unit = 2.0
    gp.check(lambda pose, points: (pose * points).as_subclass(Pose), pose, points, order=2)
    assert wrong_in(lambda pose, x: pose * sine(2)(x), pose, points, against=lambda pose, x: pose * x.sin()) == ["x"]
    assert gp.explore(lambda pose, x: pose * x, pose, points, shapes="N 4, N 3", max_examples=8).passed


def test_a_tensor_that_wraps_others_is_passed_on_or_refused():
    pair = TwoTensor(randn(3), randn(3))
    gp.check(lambda x, pair: x * pair.a, randn(3), pair)
    with pytest.raises(gp.UsageError, match="x is a TwoTensor, which wraps other tensors"):
        gp.check(torch.sin, pair.requires_grad_())


def step(x, parameters):
    h = np.tanh(parameters["W"] @ x + parameters["b"])
    return h, (x, h, parameters)


LAYOUTS = {
    "nested": lambda dx, dw, db: (dx, {"W": dw, "b": db}),
    "prefixed": lambda dx, dw, db: (dx, {"db": db, "dW": dw}),
    "one dictionary": lambda dx, dw, db: {"dx": dx, "dW": dw, "db": db, "dh": None},
    "flat": lambda dx, dw, db: (dx, dw, db),
}


def step_with(layout, factor=1):
    def backward(dh, cache):
        x, h, parameters = cache
        da = dh * (1 - h**2)
        return layout(parameters["W"].T @ da, factor * np.outer(da, x), da)

    return gp.from_numpy(step, backward, cache=True), randn(4).numpy(), {"W": randn(3, 4).numpy(), "b": np.ones(3)}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_numpy_parameters_and_gradients_in_dictionaries(layout):
    assert len(gp.check(*step_with(layout)).findings) == 3
    assert wrong_in(*step_with(layout, 2)) == ["parameters['W']"]


def test_a_numpy_gradient_under_an_unknown_name_is_not_taken_for_a_missing_one():
    with pytest.raises(gp.UsageError, match=r"nothing for parameters\['W'\], and weights for no argument"):
        gp.check(*step_with(lambda dx, dw, db: (dx, {"weights": dw, "b": db})))
    assert wrong_in(*step_with(lambda dx, dw, db: (dx, {"b": db}))) == ["parameters['W']"]


@pytest.mark.parametrize("cache", [lambda x: x, lambda x: (x, 2), lambda x: {"x": x}])
def test_a_forgotten_cache_flag_is_named(cache):
    with pytest.raises(gp.UsageError, match="pass cache=True"):
        gp.check(gp.from_numpy(lambda x: (np.sin(x), cache(x)), lambda dy, cache: dy), np.ones(3))


def test_what_stops_our_own_code_is_a_usage_error():
    with pytest.raises(gp.UsageError, match="gradproof cannot check sin"):
        gp.check(torch.sin, np.ones(3, dtype=np.longdouble))


def test_numpy_data_beside_parameters_and_statistics_beside_data_need_no_gradient():
    layer = gp.from_numpy(lambda x, p: x @ p["W"], lambda dy, x, p: {"dW": x.T @ dy})
    assert list(gp.check(layer, np.ones((4, 3)), {"W": np.eye(3)}).not_checked) == ["the gradient of x"]
    gp.check(gp.from_numpy(lambda x, state: 2 * x, lambda dy, x, state: 2 * dy), np.ones(3), {"mean": np.zeros(3)})


def test_a_crash_in_the_gradient_of_an_argument_beside_a_parameter_fails():
    layer = custom(torch.mm, lambda dy, x, w: (dy @ w if x.requires_grad else None, x.T @ dy))
    assert verdict(layer, randn(4, 3), nn.Parameter(randn(3, 5))) == "fail"


def test_a_constant_at_which_torch_has_no_finite_gradient_is_listed():
    result = gp.check(lambda w, mask: (w + mask.log()).softmax(0), nn.Parameter(randn(3)), torch.tensor([1.0, 1, 0]))
    assert list(result.not_checked) == ["the gradient of mask"]


def test_parameters_that_are_passed_only_to_name_them_are_judged():
    w = nn.Parameter(randn(3))
    assert wrong_in(lambda x, *_: x * sine(2)(w), randn(3), w) == ["arg1"]


@pytest.mark.parametrize("wrap", [lambda y: {"y": y}.values(), lambda y: {y}, lambda y: (each for each in [y])])
def test_an_output_is_found_in_any_collection(wrap):
    assert verdict(lambda x: (x.cos(), wrap(sine(2)(x))), randn(3)) == "fail"
