"""The derivation of a forward pass, in the first way of calling it that it takes."""

from collections.abc import Sequence

from gradproof.checking.explore.sources import Outside
from gradproof.checking.explore.spaces import Space
from gradproof.checking.layers.base import Bridge, LayerError
from gradproof.checking.layers.pytorch.state.isolation import isolated
from gradproof.checking.prove.naming import signature_of
from gradproof.checking.reading.forward import derivation_of
from gradproof.errors import UsageError
from gradproof.symbolic.derivation import Derivation
from gradproof.symbolic.reading.program import Unreadable
from gradproof.symbolic.reading.reader import READING_STEPS


def require_torch(bridge: Bridge | None, command: str) -> None:
    """A jaxpr holds its sizes as numbers, so nothing could be said of any other."""
    if bridge:
        raise UsageError(f"{command} reads only PyTorch code; for a JAX function, use check or explore")


def traced(spaces: Sequence[Space]) -> Derivation:
    problems = []
    for space in spaces:
        draw = space.example or space.maker.ordinary
        try:
            with space.call(draw) as call, isolated(0, call):
                require_torch(call.bridge, "trace")
                call.forward()
                return derivation_of(signature_of(space, draw, call), call, as_autograd=True, steps=READING_STEPS)[0]
        except Outside as outside:
            problems.append(str(outside))
        except LayerError as error:
            problems.append(f"{call.name} raises {type(error.error).__name__} with these arguments: {error.error}")
        except Unreadable as error:
            raise UsageError(f"{call.name} cannot be read as a formula: {error}") from None
    raise UsageError(problems[0])
