"""Registering a faulty layer and its twin from one forward and one backward."""

from functools import partial

from tests.corpus.case import Case
from tests.corpus.unseen.pairs import kernel

CASES: list[Case] = []
FORWARDS = {}
"""Each case's forward code, by name: plain PyTorch, so autograd can confirm the label."""


def pair(name, forward, *, wrong, why, against=False, **shared):
    """Register "<layer>/<fault>" and its twin. The backward takes `faulty`, the cotangents, then the arguments."""

    def register(backward):
        title = name.partition("/")[0].title().replace("-", "")
        common = {"against": forward if against else None, **shared}
        faulty, fixed = (kernel(title, forward, partial(backward, flag)) for flag in (True, False))
        CASES.append(Case(name, faulty, wrong=wrong, why=why, **common))
        CASES.append(Case(f"{name}/fixed", fixed, why="The fault is removed.", **common))
        FORWARDS[name] = FORWARDS[f"{name}/fixed"] = forward
        return backward

    return register
