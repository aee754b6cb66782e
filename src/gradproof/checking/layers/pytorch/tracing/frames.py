"""The user's code on the stack: its lines, the names of its variables, and its builtins that would fix a size."""

import builtins
import dis
import math
import os
import sys
import sysconfig
import traceback
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

LIBRARIES = ("torch", "gradproof", "sympy", "optree")
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@cache
def _is_users(module: str, file: str) -> bool:
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and module.partition(".")[0] in sys.stdlib_module_names
    return module.partition(".")[0] not in LIBRARIES and not is_standard


def users(frames: Iterable[FrameType]) -> list[FrameType]:
    return [each for each in frames if _is_users(each.f_globals.get("__name__", ""), each.f_code.co_filename)]


def stack(below: FrameType) -> Iterator[FrameType]:
    """From the innermost frame outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not below:
        yield frame
        frame = frame.f_back


def line(file: str, number: int) -> str:
    relative = os.path.relpath(file)
    return f"{file if relative.startswith('..') else relative}:{number}"


def raised_in(error: BaseException) -> list[FrameType]:
    return users(frame for frame, _ in traceback.walk_tb(error.__traceback__))


def is_raised_by(error: BaseException, frames: Container[FrameType]) -> bool:
    """Whether it began at a `raise` or an `assert` in one of these."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or last.tb_frame not in frames or error.__context__:
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def place_of(error: BaseException) -> str:
    """The last line of the user's on the way to it."""
    numbers = dict(traceback.walk_tb(error.__traceback__))
    return next((line(each.f_code.co_filename, numbers[each]) for each in reversed(raised_in(error))), "")


def _number_type(plain: type, convert: Any) -> type:
    class Like(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, (plain, torch.SymInt if plain is int else torch.SymFloat))

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is plain

        def __hash__(cls) -> int:
            return hash(plain)

        def __call__(cls, *args: Any) -> Any:
            if len(args) == 1 and isinstance(args[0], torch.Tensor):
                args = (args[0].item(),)
            return convert(*args) if len(args) == 1 and isinstance(args[0], SYMBOLIC) else plain(*args)

    return Like(plain.__name__, (plain,), {})


def _sqrt(x: Any) -> Any:
    return torch.sym_sqrt(x) if isinstance(x, SYMBOLIC) else math.sqrt(x)


def _pow(x: Any, y: Any) -> Any:
    return torch.sym_float(x) ** y if isinstance(x, SYMBOLIC) else math.pow(x, y)


class _Type(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, type)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        found: Any = type(*args, **kwargs)
        real = {torch.SymInt: int, torch.SymFloat: float, FakeTensor: torch.Tensor}.get(found, found)
        return STAND_INS.get(id(real), real)


STAND_INS = {
    id(type): _Type("type", (), {}),
    id(len): lambda x: x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else len(x),
    id(float): _number_type(float, torch.sym_float),
    id(int): _number_type(int, torch.sym_int),
    id(math.sqrt): _sqrt,
    id(math): SimpleNamespace(**vars(math) | {"sqrt": _sqrt, "pow": _pow}),
}
"""Python makes these take or return plain numbers."""


@contextmanager
def keeping_sizes(namespace: dict[str, Any]) -> Iterator[None]:
    """Within this, the code of a module that calls `len(x)` or `math.sqrt(n)` gets a symbolic number."""
    visible = (vars(builtins) | namespace).items()
    changes = {name: STAND_INS[id(value)] for name, value in visible if id(value) in STAND_INS}
    before = {name: namespace[name] for name in changes if name in namespace}
    namespace.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del namespace[name]
        namespace.update(before)
