"""Holds every generated function of a derivation against autograd through an independent torch function."""

import tracemalloc

import numpy as np
import torch


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def pull_back(outputs, inputs, cotangents):
    # The zero keeps every input in the graph, so that an unused one gets zeros.
    loss = sum((y * v).sum() for y, v in zip(outputs, cotangents, strict=True)) + 0 * sum(x.sum() for x in inputs)
    return torch.autograd.grad(loss, inputs, create_graph=True)


def derivatives(function, arguments, positions):
    """Values up to second order, as (arguments, results) for each generated function."""
    generator = torch.Generator().manual_seed(0)

    def like(tensors):
        return [torch.randn(t.shape, dtype=t.dtype, generator=generator).requires_grad_() for t in tensors]

    arguments = [each.detach().requires_grad_(n in positions) for n, each in enumerate(arguments)]
    inputs = [arguments[n] for n in positions]
    outputs = as_tuple(function(*arguments))
    cotangents, tangents = like(outputs), like(inputs)
    gradients = pull_back(outputs, inputs, cotangents)
    second = pull_back(gradients, cotangents + inputs, tangents)
    return {
        "forward": (arguments, outputs),
        "backward": (cotangents + arguments, gradients),
        "jvp": (tangents + arguments, second[: len(outputs)]),
        "double_backward": (tangents + cotangents + arguments, second),
    }


def assert_agrees(derivation, function, arguments, tolerance=1e-10):
    positions = derivation.backward.gradients_for
    through_torch = derivatives(derivation.apply, arguments, positions)
    for name, (given, expected) in derivatives(function, arguments, positions).items():
        arrays = [each.detach().numpy().copy() for each in given]
        for array in arrays:
            array.flags.writeable = False
        found = as_tuple(getattr(derivation, name)(*arrays))
        for n, (ours, in_torch, truth) in enumerate(zip(found, through_torch[name][1], expected, strict=True)):
            options = {
                "rtol": tolerance,
                "atol": tolerance,
                "equal_nan": False,
                "strict": True,
                "err_msg": f"{name}[{n}]",
            }
            np.testing.assert_allclose(ours, truth.detach().numpy(), **options)
            np.testing.assert_allclose(in_torch.detach().numpy(), truth.detach().numpy(), **options)
            assert not any(np.shares_memory(ours, other) for other in [*arrays, *found[:n]])
        narrow = [array.astype(np.float32) if array.dtype.kind == "f" else array for array in arrays]
        assert {each.dtype for each in as_tuple(getattr(derivation, name)(*narrow))} == {np.dtype(np.float32)}


def example(derivation, **given):
    """Ordinary values, with every size different."""
    sizes = {name: 3 + n for n, name in enumerate(derivation.size_names)} | given
    shapes, generator = derivation.shapes(sizes), torch.Generator().manual_seed(1)

    def draw(argument):
        if argument.kind == "index":
            limit, _ = derivation.choices(argument.name, sizes)
            return torch.randint(limit, shapes[argument.name], generator=generator)
        sample = torch.rand if derivation.domain(argument.name).low == 0 else torch.randn
        return sample(shapes[argument.name], dtype=torch.float64, generator=generator)

    return [draw(argument) for argument in derivation.arguments]


def peak_bytes(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
