"""A call that gives the failure again when it is pasted in place of the user's."""

import ast
import inspect
import linecache
from collections.abc import Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradproof.checking.explore.draw import Draw
from gradproof.checking.explore.spaces import Setting, Space
from gradproof.checking.layers.pytorch.prepare import LayerCall, name_of

MAX_WRITTEN_OUT = 16
"""Tensors with more entries than this, all together, are replayed from their seed instead of being written out."""
MAX_SOURCE = 200
CHECK_OPTIONS = ("against", "order", "jvp", "probes", "waive", "approx", "seed")


@dataclass(frozen=True)
class Spelling:
    """The user's call of `explore`, as source text."""

    prefix: str
    """What stands before the function's name, such as "gp."."""
    layer: str
    args: list[str]
    options: dict[str, str]


def spelling(frame: FrameType | None, layer: Any, args: int, options: Mapping[str, Any]) -> Spelling:
    """From the caller's source if it can be read, else from the values. `options` are those that were given."""
    written = {name: _value(name, value) for name, value in options.items()}
    call = _call_at(frame)
    if call is None or not call.args or isinstance(call.args[0], ast.Starred):
        return Spelling("gp.", _value("layer", layer), ["*args"] * bool(args), written)
    given = {word.arg: ast.unparse(word.value) for word in call.keywords if word.arg in written}
    written |= {str(name): text for name, text in given.items() if len(text) <= MAX_SOURCE or name == "inputs"}
    prefix = f"{ast.unparse(call.func.value)}." if isinstance(call.func, ast.Attribute) else "gp."
    return Spelling(prefix, ast.unparse(call.args[0]), list(map(ast.unparse, call.args[1:])), written)


def _call_at(frame: FrameType | None) -> ast.Call | None:
    if frame is None or (span := inspect.getframeinfo(frame, 0).positions) is None:
        return None
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == (span[1], span[3]):
            return node if ast.unparse(node.func).endswith("explore") else None
    return None


def _value(role: str, value: Any) -> str:
    if callable(value):
        name = name_of(value) + ".apply" * (getattr(value, "__name__", "") == "apply")
        return name if name.replace(".", "_").isidentifier() and not isinstance(value, torch.nn.Module) else role
    text = repr(value)
    return role if text.startswith("<") or "tensor(" in text else text


class _Text(str):
    __repr__ = str.__str__


def _literal(tensor: Tensor, requires_grad: bool) -> _Text:
    extras = f", device={str(tensor.device)!r}" * (tensor.device.type != "cpu") + ", requires_grad=True" * requires_grad
    return _Text(f"torch.tensor({_numbers(tensor.tolist(), tensor.dtype)}, dtype={tensor.dtype}{extras})")


def _numbers(values: Any, dtype: torch.dtype) -> str:
    if isinstance(values, list):
        return f"[{', '.join(_numbers(value, dtype) for value in values)}]"
    if isinstance(values, float):  # The fewest digits that give the same number in this dtype.
        rounded = (float(f"{values:.{digits}g}") for digits in range(1, 18))
        values = next(short for short in rounded if torch.tensor(short, dtype=dtype).item() == values)
    return repr(values)


def reproduce(said: Spelling, space: Space, draw: Draw, call: LayerCall) -> str:
    plain = all(isinstance(leaf, Tensor | int | float | str | None) for leaf in call.arguments.leaves)
    is_writable = (
        plain
        and sum(x.numel() for x in call.given) <= MAX_WRITTEN_OUT
        and len(call.arguments.slot_of) == len(call.slots)
        and not any(slot.captured for slot in call.slots)
        and all(
            x.layout == torch.strided and x.is_contiguous() and x.numel() and x.isfinite().all() for x in call.given
        )
    )
    if draw == space.example and space.setting == Setting() and not is_writable:
        options = {name: text for name, text in said.options.items() if name in (*CHECK_OPTIONS, "kwargs", "wrt")}
        return _written(f"{said.prefix}check", [said.layer, *said.args], options)
    if is_writable:
        literals: Any = [_literal(x, slot.varies) for x, slot in zip(call.given, call.slots, strict=True)]
        args, kwargs = call.arguments.fill(literals)
        options = {name: text for name, text in said.options.items() if name in CHECK_OPTIONS}
        options |= {"kwargs": repr(kwargs)} if kwargs else {}
        return _written(f"{said.prefix}check", [said.layer, *map(repr, args)], options)
    options = {name: text for name, text in said.options.items() if name not in ("max_examples", "seconds")}
    options |= _setting(space.setting) | {"replay": repr(draw.token)}
    return _written(f"{said.prefix}explore", [said.layer, *said.args], options)


def _setting(setting: Setting) -> dict[str, str]:
    dtypes = {"dtypes": f"[{setting.dtype}]"} if setting.dtype else {}
    return dtypes | ({"devices": repr([str(setting.device)])} if setting.device else {})


def _written(function: str, args: list[str], options: Mapping[str, str]) -> str:
    return f"{function}({', '.join([*args, *(f'{name}={text}' for name, text in options.items())])})"
