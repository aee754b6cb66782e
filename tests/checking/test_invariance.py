"""A verdict is about the gradient, so changes that leave the gradient's correctness alone leave the verdict too."""

import hypothesis
import torch
from hypothesis import strategies as st

from tests.checking.layers import DTYPES, F16
from tests.corpus import planted
from tests.corpus.forms import KERNEL, OPERATORS, in_form, spoiled
from tests.corpus.verdicts import result_of

LAYERS = planted.LAYERS | planted.OTHER_LAYERS


def reshaped(layer, args, power):
    return lambda *xs: layer(*xs).reshape(1, -1, 1), args


def scaled_output(layer, args, power):
    return lambda *xs: layer(*xs) * 2.0**power, args


def scaled_argument(layer, args, power):
    return lambda x, *rest: layer(x / 2.0**power, *rest), (args[0] * 2.0**power, *args[1:])


def before_another_output(layer, args, power):
    return lambda *xs: (layer(*xs), xs[0].sin() * 2.0**power), args


def after_another_output(layer, args, power):
    return lambda *xs: (xs[0].sin() * 2.0**power, layer(*xs)), args


def with_an_unused_cast(layer, args, power):
    return lambda *xs: (xs[0].to(torch.float8_e4m3fn if power % 2 else torch.bfloat16), layer(*xs))[1], args


CHANGES = [reshaped, scaled_output, scaled_argument, before_another_output, after_another_output, with_an_unused_cast]


@hypothesis.seed(0)
@hypothesis.settings(max_examples=120, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(
    name=st.sampled_from(list(LAYERS)),
    change=st.sampled_from(CHANGES),
    dtype=st.sampled_from(DTYPES),
    form=st.sampled_from([OPERATORS, OPERATORS, KERNEL]),
    is_faulty=st.booleans(),
    power=st.integers(-30, 30),
    seed=st.integers(0, 2**16),
)
def test_a_verdict_does_not_depend_on_how_the_layer_is_written(name, change, dtype, form, is_faulty, power, seed):
    plain, draw = LAYERS[name]
    torch.manual_seed(seed)
    args = tuple(x.to(dtype) if x.is_floating_point() else x for x in draw(8))
    # A fault of a few hundred units of rounding, or a doubled row where that is less.
    factor = 1 + min(1, max(500 * torch.finfo(dtype).eps, 1e-3)) * is_faulty
    layer, args = change(in_form(spoiled(plain, 2, factor), form), args, power // 8 if dtype == F16 else power)
    assert result_of(layer, *args, probes=[], seed=seed).verdict == ("fail" if is_faulty else "pass")
