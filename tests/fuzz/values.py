"""Holds the generated code of a formula against the interpreter: four functions, two spellings, two precisions."""

import random
import re
from collections import Counter
from fractions import Fraction

import numpy as np
import torch
from torch.autograd import forward_ad

import gradproof as gp
from tests.fuzz.formulas import point
from tests.fuzz.interpreter import Formula, Run, read
from tests.fuzz.numbers import Dual, Number, Undefined, Unwieldy
from tests.symbolic.oracle import as_tuple

SLACK = 8
"""How many times the error bound of the formula as typed is allowed."""
UNITS = {np.float32: 2.0**-24, np.float64: 2.0**-53}
FINEST = {2.0**-24: 2.0**-149, 2.0**-53: 1e-56}
"""By unit, what is allowed besides. For float32, that is its smallest number."""
RANGES = {np.float32: 1e30, np.float64: 1e280}
"""How far apart the values of a run may lie, for floats to hold it and its derivatives."""
FEATURES = {
    "batch axes": r"\.\.\.",
    "a split axis": r"\w\[\(",
    "noise": "noise",
    "a constant of 0": "P = 0",
    "a recurrence": "# recurrence",
    "a window": "# window",
    "a prefix": "# prefix",
    "prod": "prod",
    "logdet": "logdet",
    "inv": "inv",
    "and or or": r" (and|or) (?!-1\n)",
    "a computed subscript": r"[a-z]\[([^][]*, )?(min\(max\()?(floor|round)\((2 \* abs\()?(where|[a-z]\[|s\))",
}
BATCHES = {0: [(0,), (2, 0)], 1: [(), (1,)], 4: [(4,), (2, 2)]}


def duals(array, *directions):
    """By subscripts. Reverse mode multiplies in another order, so the directions count as rounded."""
    error = None if array.dtype.kind == "i" else 0.0
    return {
        at: Dual(
            Number(array[at].item(), error), *(Number(each[at].item(), abs(each[at].item())) for each in directions)
        )
        for at in np.ndindex(array.shape)
    }


def check_values(text, seed, points=2, targets=("numpy", "torch")):
    """Returns a count of what was compared."""
    derivation, formula, rng, tally = gp.derive(text), Formula(text), random.Random(seed), Counter()
    tally.update(f"with {feature}" for feature, sign in FEATURES.items() if re.search(sign, text))
    for _ in range(points):
        at = point(formula, rng)
        try:
            Trial(derivation, formula, at, rng, tally, targets).run()
        except (Unwieldy, OverflowError):
            tally["points beyond floats"] += 1
        except Exception as error:
            # The language refuses arithmetic beyond int64, and a derivative may put one subscript into another.
            if isinstance(error, ValueError) and f"< {2**63}, but" in str(error):
                tally["derivatives refused"] += 1
                continue
            error.add_note(f"{text}\nseed {seed}: {at}")
            raise
    return tally


class Trial:
    def __init__(self, derivation, formula, at, rng, tally, targets):
        self.targets = targets
        self.derivation, self.formula, self.at, self.tally = derivation, formula, at, tally
        self.constants = {name: value for name, value in at.sizes.items() if name in formula.constants}
        steps = [at.scale * n / 8 for n in (-11, -7, -5, 3, 4, 9, 13)]
        self.a, self.b = (
            {name: np.float32(rng.choices(steps, k=x.size)).reshape(x.shape) for name, x in self.inputs} for _ in "ab"
        )
        # The interpreter has an axis for each subscript. The caller has several for `...`, and one for a split.
        batch = at.sizes.get("Batch", 1)
        shapes = derivation.shapes(at.sizes | {"...": rng.choice(BATCHES.get(batch, [(batch,), (1, batch)]))})
        self.shapes = {name: tuple(max(length, 0) for length in shape) for name, shape in shapes.items()}
        self.arguments = [at.arrays[name].reshape(self.shapes[name]) for name in formula.kinds]
        self.tangents = [step.reshape(self.shapes[name]) for name, step in self.a.items()]

    @property
    def inputs(self):
        return [(name, self.at.arrays[name]) for name in self.formula.inputs]

    def interpreted(self, off_axis, moving=()):
        arrays = {
            name: duals(array, self.a[name], self.b[name]) if name in moving else duals(array)
            for name, array in self.at.arrays.items()
        }
        run, outputs = Run(self.formula, self.at.sizes, arrays, off_axis=off_axis), {}
        for n, name in enumerate(self.formula.outputs):
            for place in run.places(name):
                try:
                    outputs[n, place] = run.entry(name, place)
                except Undefined:
                    outputs[n, place] = None
        return run, outputs

    def run(self):
        run, outputs = self.interpreted(None, moving=self.formula.inputs)
        try:
            self.derivation.forward(*self.arguments, **self.constants)
        except ValueError as refusal:
            return self.check_refusal(run, str(refusal))
        self.cotangents = [self.at.arrays[f"d{name}"].reshape(self.shapes[name]) for name in self.formula.outputs]
        is_defined = None not in outputs.values()
        off_axis = [] if is_defined else self.off_axis()
        for dtype, unit in UNITS.items():
            fits = max(run.largest, 1 / run.smallest) < RANGES[dtype] and run.margin > SLACK * unit
            has_slopes = is_defined and run.is_smooth and max(run.largest / run.smallest, run.steepest) < RANGES[dtype]
            for spelling in [getattr(self, f"in_{target}") for target in self.targets] * fits:
                found = {name: self.by_subscripts(name, each) for name, each in spelling(dtype, has_slopes).items()}
                self.where = f"{spelling.__name__}, {dtype.__name__}"
                for (n, place), truth in outputs.items():
                    if truth is not None:
                        self.compare("forward", found["forward"][n][place], truth.value, unit)
                    if has_slopes:
                        self.compare("jvp", found["jvp"][n][place], truth.a, unit)
                        self.compare("double_backward", found["double_backward"][n][place], truth.a, unit)
                for n, place in off_axis:
                    assert np.isnan(found["forward"][n][place]), f"a read off the axis is a number: {self.where}"
                    self.tally["reads off the axis"] += 1
                if has_slopes:
                    loss, second = run.loss(), found["double_backward"][len(self.cotangents) :]
                    self.compare("backward", self.along(self.a, found["backward"]), loss.a, unit)
                    self.compare("double_backward", self.along(self.b, second), loss.ab, unit)
        self.check_half_precision()
        return None

    def by_subscripts(self, function, results):
        outputs, inputs = [f"d{name}" for name in self.formula.outputs], self.formula.inputs
        names = {"backward": inputs, "double_backward": outputs + inputs}.get(function, outputs)
        return [each.reshape(self.at.arrays[name].shape) for each, name in zip(results, names, strict=True)]

    def check_refusal(self, run, message):
        """The code may refuse sizes that fail the test that it names, and an index that has no value to take."""
        if needs := re.match(r"the formula needs (.*), but", message):
            assert not run.holds(read(needs[1]), {}), message
        else:
            assert "is not in range(0)" in message, message
        self.tally["points refused"] += 1

    def off_axis(self):
        """The entries of the outputs that depend on what a read off the axis gives."""
        (run, first), (other, second) = self.interpreted(1), self.interpreted(2)
        pairs = [(key, first[key], second[key]) for key in first if first[key] and second[key]]
        is_clear = min(run.margin, other.margin) > SLACK * UNITS[np.float32]
        return [key for key, a, b in pairs if is_clear and abs(a.value.value - b.value.value) > a.value.size * 1e-30]

    def along(self, direction, gradients):
        pairs = zip(direction.values(), gradients, strict=True)
        return sum(np.sum(step.astype(np.float64) * gradient) for step, gradient in pairs)

    def compare(self, function, found, truth, unit):
        allowed = SLACK * unit * (truth.stray + truth.size) + FINEST[unit]
        if not np.isfinite(allowed):
            raise Unwieldy
        is_close = np.isfinite(found) and abs(Fraction(float(found)) - truth.value) <= allowed
        assert is_close, f"{function} gives {found}, not {float(truth.value)} ± {allowed:.1g}: {self.where}"
        self.tally[function] += 1

    def cast(self, arrays, dtype):
        return [array.astype(dtype if array.dtype.kind == "f" else array.dtype) for array in arrays]

    def in_numpy(self, dtype, has_slopes):
        arguments, cotangents, a = (self.cast(each, dtype) for each in (self.arguments, self.cotangents, self.tangents))
        for array in (*arguments, *cotangents, *a):
            array.flags.writeable = False
        given = {"forward": [], "backward": cotangents, "jvp": a, "double_backward": a + cotangents}
        shapes = {"forward": cotangents, "backward": a, "jvp": cotangents, "double_backward": cotangents + a}
        found = {}
        for name in given if has_slopes else ["forward", "backward"]:
            found[name] = as_tuple(getattr(self.derivation, name)(*given[name], *arguments, **self.constants))
            assert [(each.shape, each.dtype) for each in found[name]] == [
                (each.shape, dtype) for each in shapes[name]
            ], name
        for name, whole in zip(self.formula.inputs, found["backward"], strict=True):
            alone = self.derivation.backward(*cotangents, *arguments, **self.constants, wanted={name})
            (only,) = (each for each in alone if each is not None)
            np.testing.assert_array_equal(only, whole, f"d{name} alone", strict=True)
        return found

    def in_torch(self, dtype, has_slopes):
        arguments, cotangents, a = (
            list(map(torch.from_numpy, self.cast(each, dtype)))
            for each in (self.arguments, self.cotangents, self.tangents)
        )
        by_name = dict(zip(self.formula.kinds, arguments, strict=True))
        inputs = [by_name[name].requires_grad_() for name in self.formula.inputs]
        found = {"forward": as_tuple(self.derivation.apply(*arguments, **self.constants))}
        if has_slopes:
            cotangents = [each.requires_grad_() for each in cotangents]
            found["backward"] = torch.autograd.grad(found["forward"], inputs, cotangents, create_graph=True)
            found["double_backward"] = torch.autograd.grad(found["backward"], cotangents + inputs, a)
            with forward_ad.dual_level():
                moving = by_name | dict(zip(self.formula.inputs, map(forward_ad.make_dual, inputs, a), strict=True))
                outputs = as_tuple(self.derivation.apply(*moving.values(), **self.constants))
                found["jvp"] = [forward_ad.unpack_dual(each).tangent for each in outputs]
        return {name: [each.detach().numpy() for each in results] for name, results in found.items()}

    def in_jax(self, dtype, has_slopes):
        """Each point is compiled, so only benchmarks/fuzz.py asks for it."""
        import jax

        from gradproof.checking.layers.jax.program import QUICKLY

        def run(arguments, cotangents, a):
            by_name = dict(zip(self.formula.kinds, arguments, strict=True))

            def forward(*inputs):
                moved = by_name | dict(zip(self.formula.inputs, inputs, strict=True))
                return as_tuple(self.derivation.apply_jax(*moved.values(), **self.constants))

            def backward(cotangents, inputs):
                return list(jax.vjp(forward, *inputs)[1](tuple(cotangents)))

            inputs = [by_name[name] for name in self.formula.inputs]
            found = {"forward": forward(*inputs)}
            if has_slopes:
                found["backward"], second = jax.vjp(backward, cotangents, inputs)
                found["double_backward"] = jax.tree.leaves(second(a))
                found["jvp"] = as_tuple(self.derivation.apply_jax.__globals__["jvp"](*a, *arguments, **self.constants))
            return found

        given = [self.cast(each, dtype) for each in (self.arguments, self.cotangents, self.tangents)]
        with jax.enable_x64(dtype == np.float64):
            return jax.tree.map(np.asarray, jax.jit(run).lower(*given).compile(QUICKLY)(*given))

    def check_half_precision(self):
        """It is computed in float32, and rounded once. A Python number is not rounded with the arrays."""

        def outputs(dtype):
            tensors = [torch.from_numpy(each) for each in self.arguments]
            tensors = [each.bfloat16().to(dtype) if each.is_floating_point() else each for each in tensors]
            return as_tuple(self.derivation.apply(*(each if each.ndim else 0.1 for each in tensors), **self.constants))

        if any(each.ndim == 0 for each in self.arguments):
            for half, single in zip(outputs(torch.bfloat16), outputs(torch.float32), strict=True):
                torch.testing.assert_close(half, single.bfloat16(), rtol=0, atol=0, equal_nan=True)
                self.tally["half precision"] += 1
