"""The floating tensors that are frozen in the example. Someone else may train them."""

from collections.abc import Iterator
from dataclasses import replace

from gradproof.checking.explore.caller import Caller, Glance
from gradproof.checking.explore.draw import Draw
from gradproof.checking.explore.sources import Floats
from gradproof.checking.numerics.tensors import is_inexact

MAX_TRAINED = 8
GETS_NONE = "it is frozen in the example, and gets none if it requires grad"
"""That is right for a target or a table, and wrong for a weight. Nothing in the call says which it is."""


def gradient_of(name: str) -> str:
    return f"the gradient of {name}"


def without_gradient(caller: Caller, draw: Draw) -> set[str]:
    """The newly trained tensors that the layer or the reference takes for constants."""
    looks = [caller.layer] if caller.options.against is None else [caller.layer, caller.truth]
    found = [glance.gradients for look in looks if (glance := look(draw)) and not glance.error]
    return {name for name in draw.trained if any(name not in each or not each[name].any() for each in found)}


def thawed(caller: Caller, base: Draw, left_out: dict[str, str]) -> Iterator[Draw]:
    """`base` with each in turn requiring grad. `left_out` gets a reason for all of them, should no draw pass."""
    floats = {source.name for source in caller.space.maker.sources if isinstance(source, Floats)}
    for k, slot in enumerate(each for each in caller.space.frozen if is_inexact(each.tensor)):
        draw, key = replace(base, trained=[slot.name]), gradient_of(slot.name)
        if slot.name not in floats or k >= MAX_TRAINED:
            left_out[key] = "it is frozen in the example"
        elif not caller.takes(draw):
            left_out[key] = "the layer or the reference refuses it if it requires grad"
        elif not without_gradient(caller, draw):
            left_out[key] = "it is frozen in the example, and no draw that trains it could be judged"
            yield draw
        else:
            left_out[key] = GETS_NONE
            usual, glance = caller.layer(base), caller.layer(draw)
            others = {name: g for name, g in glance.gradients.items() if name != slot.name} if glance else {}
            if usual and glance and not usual.equals(Glance(glance.outputs, others)):
                yield draw  # The other gradients still have to be right.
