"""A NumPy forward and backward pair as a differentiable torch function."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from gradproof.checking.layers.numpy_gradients import match
from gradproof.checking.layers.pytorch.running.passes import WrongShape
from gradproof.checking.layers.pytorch.values.arguments import Arguments
from gradproof.checking.layers.pytorch.values.names import accepts, argument_names
from gradproof.checking.numerics.tensors import is_inexact
from gradproof.errors import UsageError

Function = Callable[..., Any]


def from_numpy(
    forward: Function,
    backward: Function,
    *,
    jvp: Function | None = None,
    double_backward: Function | None = None,
    cache: bool = False,
) -> "NumpyLayer":
    """A layer for `check` and `explore`, from functions of NumPy arrays.

    `forward(*arguments)` returns the outputs. `backward(*cotangents, *arguments)` returns one gradient for each
    floating array argument, or for each position in its attribute `gradients_for`. Arrays may be nested in
    dictionaries and lists, and their gradients likewise. `jvp(*tangents, *arguments)`
    takes one tangent per gradient. `double_backward(*cotangents_of_gradients, *cotangents, *arguments)` returns one
    gradient per cotangent and then one per gradient. Keyword arguments go to all of them.

    With `cache=True`, `forward` returns `(outputs, cache)`, and `backward(*cotangents, cache)` gets no more.

    >>> layer = from_numpy(np.sin, lambda dy, x: dy * np.cos(x))
    >>> layer(torch.zeros(2))
    tensor([0., 0.])
    """
    if not all(callable(function) for function in (forward, backward, jvp or len, double_backward or len)):
        raise UsageError("from_numpy takes functions: from_numpy(forward, backward)")
    if cache and (jvp or double_backward):
        raise UsageError("with cache=True, from_numpy takes neither jvp nor double_backward")
    return NumpyLayer(forward, backward, jvp, double_backward, cache)


class NumpyLayer:
    def __init__(
        self, forward: Function, backward: Function, jvp: Function | None, double_backward: Function | None, cache: bool
    ) -> None:
        self.forward, self.backward, self.jvp, self.double_backward = forward, backward, jvp, double_backward
        self.cache = cache
        self.gradients_for: Sequence[int] | None = getattr(backward, "gradients_for", None)
        self.__wrapped__ = forward
        name = getattr(forward, "__name__", "forward")
        module = str(getattr(forward, "__module__", None) or name).rpartition(".")[2]
        self.__name__ = module if name == "forward" and inspect.isfunction(forward) else name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        use = _Use(self, args, kwargs)
        return _Forward.apply(use, *use.nest.leaves)  # type: ignore[no-untyped-call]


class _Use:
    """One call of a NumPy layer: what is not a tensor, and how results map back to tensors."""

    def __init__(self, layer: NumpyLayer, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.layer = layer
        self.kwargs: Any = kwargs and optree.tree_map(_array, kwargs)  # type: ignore[arg-type]
        self.nest = Arguments(args, {}, argument_names(layer, len(args)))
        args = self.nest.leaves
        self.args = [None if isinstance(arg, Tensor) else arg for arg in args]
        self.tensors = [k for k, arg in enumerate(args) if isinstance(arg, Tensor)]
        self.floating = [k for k in self.tensors if is_inexact(args[k])]
        self.inputs = self.floating
        if layer.gradients_for is not None:
            self.inputs = [k for position in layer.gradients_for for k in self.nest.leaves_of(position)]
        self.device = args[self.tensors[0]].device if self.tensors else None
        self.kept: Any = None
        self.outputs: list[int] = []
        """The positions of the floating outputs."""

    def arguments(self, tensors: Sequence[Tensor]) -> list[Any]:
        given = dict(zip(self.tensors, tensors, strict=True))
        return [given.get(k, arg) for k, arg in enumerate(self.args)]

    def run(self, function: Function, *values: Any) -> Any:
        # A check steps outside domains on purpose, and judges NaN itself.
        with np.errstate(all="ignore"):
            arrays, count = list(map(_array, values)), len(values) - len(self.args)
            return function(*arrays[:count], *self.nest.rebuilt(arrays[count:])[0], **self.kwargs)

    def require_cache_flag(self, returned: Any) -> None:
        """Course code returns a cache after its outputs, and takes only that back."""
        if not isinstance(returned, tuple) or len(returned) < 2:
            return
        takes = partial(accepts, self.layer.backward)
        is_no_array = isinstance(returned[-1], tuple | dict)
        if is_no_array or (not takes([*returned, *range(self.nest.count)], self.kwargs) and takes(returned, {})):
            raise UsageError("forward seems to return (outputs, cache); pass cache=True to from_numpy")

    def tensor(self, value: Any) -> Tensor | None:
        if value is None:
            return None
        return torch.from_numpy(np.array(value, order="C")).to(self.device)

    def results(self, name: str, returned: Any, wanted: Sequence[Any]) -> list[Tensor | None]:
        """One tensor for each of `wanted`, in its shape."""
        values = _as_tuple(returned)
        if len(values) != len(wanted):
            raise UsageError(f"{name} returned {len(values)} arrays, but {len(wanted)} are needed")
        results = [self.tensor(value) for value in values]
        for position, (result, like) in enumerate(zip(results, wanted, strict=True)):
            if result is not None and result.shape != np.shape(like):
                # Autograd would sum a broadcast gradient silently.
                shapes = f"{tuple(result.shape)}, not {tuple(np.shape(like))}"
                raise WrongShape(f"entry {position} from {name} has shape {shapes}")
        return results

    def gradients(self, returned: Any, arguments: Sequence[Any]) -> list[Tensor | None]:
        """From what `backward` returned to one entry for each of `inputs`."""
        if self.layer.gradients_for is None:
            found = match(returned, self.nest, self.floating)
            returned = [found.get(k) for k in self.inputs]
        return self.results("backward", returned, [arguments[k] for k in self.inputs])

    def by_argument(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        found = dict(zip(self.inputs, gradients, strict=True))
        return [found.get(k) if k in self.floating else None for k in range(len(self.args))]


def _array(value: Any) -> Any:
    """On the CPU the array shares the tensor's memory and strides, so that the probes reach the NumPy code."""
    return value.numpy(force=True) if isinstance(value, Tensor) else value


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, use: _Use, *args: Any) -> Any:
        returned = use.run(use.layer.forward, *args)
        if use.layer.cache:
            if not isinstance(returned, tuple) or len(returned) < 2:
                raise UsageError("with cache=True, forward must return (outputs, cache)")
            returned, use.kept = returned[0] if len(returned) == 2 else returned[:-1], returned[-1]
        else:
            use.require_cache_flag(returned)
        outputs = [use.tensor(value) for value in _as_tuple(returned)]
        use.outputs = [k for k, y in enumerate(outputs) if y is not None and is_inexact(y)]
        ctx.use, ctx.like = use, [y if y is None else torch.empty_like(y, device="meta") for y in outputs]
        ctx.save_for_backward(*(args[k] for k in use.tensors))
        ctx.save_for_forward(*(args[k] for k in use.tensors))
        return tuple(outputs) if isinstance(returned, tuple | list) else outputs[0]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        use: _Use = ctx.use
        floating = [cotangents[k] for k in use.outputs]
        gradients = _Backward.apply(use, *floating, *use.arguments(ctx.saved_tensors))  # type: ignore[no-untyped-call]
        return None, *use.by_argument(gradients)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        use: _Use = ctx.use
        if use.layer.jvp is None:
            raise NotImplementedError("jvp=True needs from_numpy(..., jvp=...)")
        arguments = use.arguments(ctx.saved_tensors)
        seeds = [np.zeros_like(_array(arguments[k])) if tangents[k] is None else tangents[k] for k in use.inputs]
        found = use.results("jvp", use.run(use.layer.jvp, *seeds, *arguments), [ctx.like[k] for k in use.outputs])
        by_output = dict(zip(use.outputs, found, strict=True))
        return tuple(by_output.get(k) for k in range(len(ctx.like)))


class _Backward(torch.autograd.Function):
    """Takes the cotangents and then the arguments."""

    @staticmethod
    def forward(ctx: Any, use: _Use, *values: Any) -> Any:
        count = len(use.outputs)
        cotangents, arguments = values[:count], values[count:]
        if use.layer.cache:
            with np.errstate(all="ignore"):
                returned = use.layer.backward(*map(_array, cotangents), use.kept)
        else:
            returned = use.run(use.layer.backward, *values)
        ctx.use = use
        ctx.save_for_backward(*cotangents, *(arguments[k] for k in use.tensors))
        return tuple(use.gradients(returned, arguments))

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        use: _Use = ctx.use
        if use.layer.double_backward is None:
            raise NotImplementedError("order=2 needs from_numpy(..., double_backward=...)")
        count = len(use.outputs)
        cotangents, arguments = ctx.saved_tensors[:count], use.arguments(ctx.saved_tensors[count:])
        inputs = [arguments[k] for k in use.inputs]
        filled = [np.zeros_like(_array(x)) if seed is None else seed for seed, x in zip(seeds, inputs, strict=True)]
        returned = use.run(use.layer.double_backward, *filled, *cotangents, *arguments)
        found = use.results("double_backward", returned, [*cotangents, *inputs])
        return None, *found[:count], *use.by_argument(found[count:])
