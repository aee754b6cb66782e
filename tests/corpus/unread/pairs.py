"""This set's registry."""

from tests.corpus.case import Case
from tests.corpus.unseen3.pairs import Registry, Witness

REGISTRY = Registry()
CASES = REGISTRY.cases


def pair(name, plain, *, wrong, why, witness=None, against=False, **shared):
    """Register a layer and its faulty sibling, from a factory that takes `faulty` and returns the `Function`.

    `witness` draws arguments on which the fault shows, where the example's do not.
    """

    def register(factory):
        common = {"against": plain if against else None, **shared}
        CASES.append(Case(name, factory(True).apply, wrong=wrong, why=why, **common))
        CASES.append(Case(f"{name}/fixed", factory(False).apply, why="The fault is removed.", **common))
        for key in name, f"{name}/fixed":
            REGISTRY.forwards[key], REGISTRY.witnesses[key] = plain, Witness(witness)
        return factory

    return register


def scaled(factor, x):
    return (factor * x.detach()).requires_grad_()
