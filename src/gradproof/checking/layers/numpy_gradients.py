"""Which of the arrays that a NumPy backward pass returns belongs to which argument."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import optree

from gradproof.checking.layers.pytorch.values.arguments import Arguments
from gradproof.errors import UsageError

SPELLINGS = ("d{}", "{}", "d_{}", "grad_{}", "{}_grad", "g{}")
"""Of the key for the gradient of a name."""


def match(returned: Any, arguments: Arguments, floating: Sequence[int]) -> dict[int, Any]:
    """By leaf. Gradients go by position, nested as the arguments are, or in dictionaries by name."""
    values = list(returned) if isinstance(returned, tuple | list) else [returned]
    groups = [[k for k in arguments.leaves_of(position) if k in floating] for position in range(arguments.count)]
    if len(values) == 1 and isinstance(values[0], Mapping):
        return _within(values[0], floating, arguments.names)
    # Last, the arrays in dictionaries may be statistics, which get no gradient.
    unnested = [[k] for k in floating if arguments.names[k].isidentifier()]
    for targets in (list(filter(None, groups)), groups, [[k] for k in floating], unnested):
        if len(targets) == len(values):
            found = (_within(value, leaves, arguments.names) for value, leaves in zip(values, targets, strict=True))
            return {k: gradient for each in found for k, gradient in each.items()}
    listed = ", ".join(arguments.names[k] for k in floating)
    raise UsageError(
        f"backward returned {len(values)} gradients, but the floating arrays are {listed}; return one for each, or None"
    )


def _within(value: Any, leaves: Sequence[int], names: Sequence[str]) -> dict[int, Any]:
    if value is None or not leaves:
        return {}
    if len(leaves) == 1 and names[leaves[0]].isidentifier() and not isinstance(value, Mapping):
        return {leaves[0]: value}
    paths, gradients, _ = optree.tree_flatten_with_path(value, none_is_leaf=True)
    left = {tuple(map(str, path)): gradient for path, gradient in zip(paths, gradients, strict=True)}
    found = {}
    for k in leaves:
        steps = re.findall(r"[^\[\]'\"]+", names[k])
        if keys := [key for key in left if _spells(key, steps)]:
            found[k] = left.pop(max(keys, key=len))
    if left and len(found) < len(leaves):
        unmatched = ", ".join(names[k] for k in leaves if k not in found)
        raise UsageError(
            f"backward returned nothing for {unmatched}, and {', '.join(map('.'.join, left))} for no argument; "
            "name the gradient of W either W or dW"
        )
    return found


def _spells(key: Sequence[str], steps: Sequence[str]) -> bool:
    """Whether the path of a gradient is the end of that of an argument."""
    pairs = zip(reversed(key), reversed(steps), strict=False)
    return len(key) <= len(steps) and all(given in [each.format(step) for each in SPELLINGS] for given, step in pairs)
