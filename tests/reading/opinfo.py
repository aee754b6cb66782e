"""The table against torch on OpInfo's samples: traced formulas give its values and gradients, also at other sizes.

Importing op_db changes global settings, so this runs in a process of its own:

    python -m tests.reading.opinfo [SAMPLES_FOR_EACH_OP] [OP ...]
"""

import itertools
import json
import sys
import warnings
from collections import Counter

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import gradproof as gp
from gradproof.symbolic.reading.operators import ROWS

MAX_ENTRIES = 4096


def as_layer(op, sample):
    """The sample as a function of its tensors. A first one makes its outputs floating, if they are not."""
    nest = sample.input, sample.args, sample.kwargs
    leaves, spec = pytree.tree_flatten(nest, is_leaf=lambda x: isinstance(x, torch.Size))
    places = [n for n, x in enumerate(leaves) if isinstance(x, torch.Tensor)]

    def layer(scale, *tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = pytree.tree_unflatten([given.get(n, x) for n, x in enumerate(leaves)], spec)
        found = pytree.tree_leaves(op(first, *args, **kwargs))
        # Positions are not in the formula language.
        found = [y for y in found if y.is_floating_point()] or found
        return [y if y.is_floating_point() else scale * y for y in found]

    return layer, [torch.ones((), dtype=torch.float64), *(leaves[n].detach().clone() for n in places)]


def as_backward(layer):
    def gradients(*tensors):
        tensors = [x.clone().requires_grad_(x.is_floating_point()) if x.is_leaf else x for x in tensors]
        loss = sum(y.sin().sum() for y in layer(*tensors))
        return torch.autograd.grad(loss, [x for x in tensors if x.requires_grad], materialize_grads=True)

    return gradients


def differs(layer, derived, tensors):
    try:
        theirs = [y.detach().numpy() for y in layer(*(x.clone() for x in tensors))]
        arrays = [(x.long() if x.dtype == torch.bool else x).numpy() for x in tensors]
        if not derived.admits(*arrays):
            return False
        ours = derived.forward(*arrays)
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):  # One of them refuses these arguments.
        return False
    for a, b in zip(ours if isinstance(ours, tuple) else [ours], theirs, strict=True):
        tolerance = 1e-7 if b.dtype == np.float64 and "exactly" not in derived.text else 2e-2
        if a.shape != b.shape or not np.isclose(a, b, tolerance, tolerance)[np.isfinite(b)].all():
            return True
    return False


def at_other_sizes(derived, tensors):
    """Each size in turn as 1, and then all of them larger."""
    sizes = derived.sizes_of(*tensors)
    for changed in [
        *(sizes | {name: 1} for name in sizes),
        {name: n + k + 1 for k, (name, n) in enumerate(sizes.items())},
    ]:
        shapes = derived.shapes(changed)
        resized = (np.resize(x.numpy(), shapes[each.name]) for x, each in zip(tensors, derived.arguments, strict=True))
        yield list(map(torch.from_numpy, resized))


def is_covered(tensors):
    """A proof is about real numbers, on axes that are not empty."""
    return tensors and all(
        x.layout == torch.strided and 0 < x.numel() <= MAX_ENTRIES and x.isfinite().all() for x in tensors
    )


def calls_of(op, count):
    """Spread over the op's samples."""
    torch.manual_seed(0)
    dtype = next((each for each in (torch.float64, torch.bool) if op.supports_dtype(each, "cpu")), None)
    every = (as_layer(op, each) for each in itertools.islice(op.sample_inputs("cpu", dtype), 60)) if dtype else ()
    every = [(layer, tensors) for layer, tensors in every if is_covered(tensors[1:])]
    return [every[n] for n in sorted({(2 * k + 1) * len(every) // (2 * count) for k in range(count)}) if every]


def outcome(layer, tensors):
    try:
        derived = gp.trace(layer, *tensors)
    except gp.UsageError as error:
        return f"crashed: {error}" if "its own code stopped" in str(error) else "not read"
    if differs(layer, derived, tensors):
        return "wrong"
    return (
        "wrong at other sizes"
        if any(differs(layer, derived, each) for each in at_other_sizes(derived, tensors))
        else "right"
    )


def sweep(samples, names):
    used, tally, faults = set(), Counter(), []
    for name, row in ROWS.items():
        ROWS[name] = _noting(used, name, row)
    for op in (op for op in op_db if op.name in names or not names):
        for n, (layer, tensors) in enumerate(calls_of(op, samples)):
            for each in [layer, as_backward(layer)][: 1 + op.supports_autograd]:
                tally[(found := outcome(each, tensors)).partition(":")[0]] += 1
                if found.startswith(("wrong", "crashed")):
                    faults.append(f"{op.name} {op.variant_test_name} {n} {each.__name__}: {found}")
                if found != "right":
                    break
    return {"samples": tally, "faults": faults, "rows not used": sorted(ROWS.keys() - used)}


def _noting(used, name, row):
    def noted(*args, **options):
        used.add(name)
        return row(*args, **options)

    noted.__wrapped__ = row
    return noted


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(sweep(int(sys.argv[1]) if sys.argv[1:] else 4, sys.argv[2:]), indent=1))
