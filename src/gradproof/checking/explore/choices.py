"""Other values for the options of a call that are numbers or words: a stride, a scale, a reduction."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from gradproof.checking.explore.caller import Caller, Glance
from gradproof.checking.explore.draw import Choice, Draw
from gradproof.checking.explore.sources import Outside
from gradproof.checking.explore.spaces import LONGEST
from gradproof.checking.explore.switches import ABOUT_GRADIENT, ANONYMOUS, AXIS, Argument, arguments_of, words

# Behaviour cannot tell what a number promises, so the usual names decide.
ACCURACY = words(r"\w*iter\w*|\w?tol\w*|n?steps?|sweeps|terms|order|degree|samples|trunc\w*|damping|jitter|ridge")
"""A layer may be right only in the limit of such a number."""
LABEL = words(r"ignore\w*|blank|index|idx|id|seed|device")
EPSILON = words(r"eps\w*")
LAYOUT = words(r"(chunk|block|tile|split|shard|group|stride|window|kernel|dilation|pad|head|segment)\w*|k|topk")
"""Such a number says how to go through the tensors. It is neither their size nor a count of iterations."""
WORDS = (
    ("mean", "sum", "none"),
    ("none", "tanh"),
    ("zeros", "border", "reflection"),
    ("constant", "reflect", "replicate", "circular"),
    ("nearest", "linear", "bilinear", "bicubic"),
)
"""Each row has the usual alternatives for one option."""
NO_WORD = "unheard of"
TINY, CLEAR_EPSILON = 1e-3, 0.1
FEW = 8
"""A larger integer may count iterations or bits, and is only raised by one."""
CHANCE_LENGTH = 3
"""Up to this, an integer may well equal the length of an axis by chance."""


def _floats(given: float, label: str) -> list[float]:
    """On the same side of 0 and of 1, where domains end, and off both, where terms vanish."""
    if not math.isfinite(given):
        return []
    if 0 < abs(given) < TINY:  # Unless it is an epsilon, it may be a tolerance.
        return [CLEAR_EPSILON] * bool(EPSILON.search(label))
    if given in (0, 1):
        return [0.75, 1.5] if given else [0.25]
    nearer = (1 + given) / 2 if given > 1 else given * 0.6
    further = (1 + given) / 2 if 0 < given < 1 else given * 1.5
    return [float(f"{each:.6g}") for each in (nearer, further)]


def _integers(given: int, label: str) -> list[int]:
    """Never down to 0, which a kernel may divide by. A negative one mostly means "off"."""
    if given <= 1:
        return [2, 3] if given else [1, 2]
    if given <= FEW:  # With no name, it may be a few iterations that just suffice.
        further = [2 * given] if ANONYMOUS.fullmatch(label) else [2 * given, given - 1, 1]
    else:
        further = [given // 2, 3] if LAYOUT.search(label) else []
    return list(dict.fromkeys([given + 1, *further]))


def _others(argument: Argument) -> Sequence[Choice]:
    given, label = argument.given, argument.label
    if type(given) in (tuple, list) and all(type(each) is int for each in given):  # One entry at a time.
        return [[*given[:k], _integers(each, label)[0], *given[k + 1 :]] for k, each in enumerate(given)]
    if type(given) is str:
        return [word for row in WORDS if given in row for word in row if word != given]
    return _floats(given, label) if type(given) is float else _integers(given, label) if type(given) is int else []


def _objection(argument: Argument, lengths: set[int], has_reference: bool) -> str:
    label, given = argument.label, argument.given
    integers = [each for each in (given if type(given) in (tuple, list) else [given]) if type(each) is int]
    if ACCURACY.search(label):
        return "by its name it sets the accuracy"
    if not has_reference and (ABOUT_GRADIENT.search(label) or any(each < 0 for each in integers)):
        return "another value may ask for another gradient; pass a reference that takes it as against="
    if not LAYOUT.search(label) and any(each > CHANCE_LENGTH and each in lengths for each in integers):
        return "it may be the size of a tensor"
    return ""


class Choices:
    """The options that may vary, each with its other values. `left_out` says why the rest do not."""

    def __init__(self, caller: Caller, draw: Draw) -> None:
        self.caller = caller
        self.left_out: dict[str, str] = {}
        self.all: dict[str, Argument] = {}
        if caller.space.request.inputs is None:
            with suppress(Outside), caller.call(caller.space.example or draw.as_given()) as call:
                lengths = {length for x in call.given for length in (*x.shape, x.numel())}
                for argument in filter(_others, arguments_of(caller, call)):
                    if AXIS.fullmatch(label := argument.label) or LABEL.search(label) or LONGEST.search(label):
                        continue
                    if why := argument.unshared or _objection(argument, lengths, caller.options.against is not None):
                        self.left_out[argument.otherwise] = why
                    else:
                        self.all[argument.name] = argument

    def allows(self, draw: Draw) -> bool:
        return all(name in self.all and value in _others(self.all[name]) for name, value in draw.choices.items())

    def taken(self, name: str, hosts: Sequence[Draw]) -> Iterator[Draw]:
        """For each other value, the first of the `hosts` at which it means something: it may have to divide a size."""
        argument = self.all[name]
        self.left_out[argument.otherwise] = "the layer or the reference refuses other values, or ignores them"
        for value in _others(argument):
            for draw in (host.with_choices({name: value}) for host in hosts):
                if self.caller.takes(draw):
                    if self._is_judged(argument, draw):
                        self.left_out.pop(argument.otherwise, None)
                        yield draw
                    break

    def _is_judged(self, argument: Argument, draw: Draw) -> bool:
        """An option that the truth ignores may be there to change the gradient, as a clipping bound is.

        But an integer that a reference takes, or one that cuts the work into parts, has to leave it as it is.
        """
        caller, kind = self.caller, type(argument.given)
        if kind is str:  # A word that the layer does not know may take one `else` forward and another backward.
            return has_effect(caller, draw) and has_effect(caller, draw, {argument.name: NO_WORD})
        is_bound = kind is not float and (caller.options.against is not None or LAYOUT.search(argument.label))
        return bool(is_bound) or has_effect(caller, draw)


def has_effect(caller: Caller, draw: Draw, instead_of: Mapping[str, Choice] | None = None) -> bool:
    """Whether the draw's choices change the truth. Without a reference, that is the forward pass alone."""
    usual, changed = caller.truth(draw.with_choices(instead_of or {})), caller.truth(draw)
    if usual is None or changed is None:
        return usual is not changed
    if caller.options.against is None:
        usual, changed = Glance(usual.outputs, {}), Glance(changed.outputs, {})
    return not usual.equals(changed)
