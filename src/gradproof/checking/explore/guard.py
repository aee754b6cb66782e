"""Keeping torch's operators inside their domains on a device.

On the CPU, an index out of range raises. On CUDA it trips an assertion in the kernel, after which every call in the
process fails. So such an operator is tried on the CPU first.
"""

import functools
import sys
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gradproof.checking.layers.pytorch.tape.operators import each, tensors_among
from gradproof.checking.numerics.tensors import CPU, is_inexact

POSITIONS = {"index", "indices", "offsets", "repeats", "target"}
"""What torch's schemas call an operand whose integers have a domain."""
BY_VALUE = {"_assert_async", "bernoulli", "binary_cross_entropy", "masked_scatter", "multinomial", "normal", "poisson"}
"""The operators whose other operands have one."""


class OutOfDomain(Exception):
    """An operator was kept from the device, since it raises on the CPU."""


@functools.cache
def _takes_positions(operator: Any) -> bool:
    # A backward operator gets the positions that its forward gave, in a form that may be the device's own.
    names = {argument.name for argument in operator._schema.arguments}
    return bool(names & POSITIONS) and "backward" not in operator.name() and not operator.is_view


def _complaint(operator: Any, args: Any, kwargs: dict[str, Any]) -> str:
    """What the operator raises on the CPU, if it has a domain."""
    by_value = operator.overloadpacket.__name__.removesuffix("_") in BY_VALUE
    if not by_value and (not _takes_positions(operator) or all(map(is_inexact, tensors_among(args)))):
        return ""

    def moved(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return None if isinstance(x, torch.Generator) else x
        return x.to(CPU, copy=True) if by_value or not is_inexact(x) else torch.zeros_like(x, device=CPU)

    state = torch.get_rng_state()
    try:
        with suppress(NotImplementedError):  # The CPU has no such kernel.
            operator(*each(moved, args), **{name: each(moved, value) for name, value in kwargs.items()})
    except (IndexError, RuntimeError) as error:
        return str(error)
    finally:
        torch.set_rng_state(state)
    return ""


class Guard(TorchDispatchMode):
    """Unlike the recorder it lets compiled code run, which it cannot see into."""

    supports_higher_order_operators = True
    saw_device = False
    refusals = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not all(x.is_cpu or x.is_meta for x in tensors_among(args, *kwargs.values())):
            self.saw_device = True
            if func.namespace == "aten" and (complaint := _complaint(func, args, kwargs)):
                self.refusals += 1
                raise OutOfDomain(complaint)
        return func(*args, **kwargs)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def may_compile() -> bool:
    """Whether anything in this process was passed to `torch.compile`."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return bool(frames and any(frames.cached_backends.values()))
