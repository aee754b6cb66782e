"""The names that the user gave the axes of a call."""

from gradproof.checking.explore.draw import Draw
from gradproof.checking.explore.sizes import Shapes
from gradproof.checking.explore.spaces import Space
from gradproof.checking.layers.pytorch.preparing.prepare import LayerCall
from gradproof.checking.reading.signature import Length, Signature


def signature_of(space: Space, draw: Draw, call: LayerCall) -> Signature:
    passed = list(call.arguments.slot_of.values())
    lengths: list[list[Length | None]]
    if space.request.shapes is None:
        # A factory or a formula names sizes, and not axes. A length that only one of them has is taken as that.
        sizes = list(draw.sizes.values())
        names = {size: (1, name) for name, size in draw.sizes.items() if sizes.count(size) == 1 and name.isidentifier()}
        lengths = [[names.get(length) for length in call.given[k].shape] for k in passed]
    else:
        shapes = Shapes(space.request.shapes, [(call.slots[k].name, call.given[k]) for k in passed])
        lengths = [
            [None if (position, axis) in shapes.unnamed else length for axis, length in enumerate(axes)]
            for position, axes in enumerate(shapes.lengths)
        ]
    return Signature(call, {k: each for k, each in zip(passed, lengths, strict=False) if not call.slots[k].captured})
