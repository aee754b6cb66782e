"""Each derived gradient of the catalogue with one term dropped, doubled or negated."""

from dataclasses import dataclass

import numpy as np

import gradproof as gp

CHANGES = {"dropped": 0, "doubled": 2, "negated": -1}
# At their defaults these constants make a term vanish, or the tensors needlessly large.
CONSTANTS = {"cross_entropy": {"label_smoothing": 0.1}, "groupnorm": {"G": 2}}


@dataclass(frozen=True)
class Mutant:
    formula: gp.Derivation
    position: int
    """Among the inputs."""
    name: str
    term: object
    factor: int

    @property
    def layer(self):
        def backward(*given):
            gradients = list(self.formula.backward(*given))
            with np.errstate(all="ignore"):
                gradients[self.position] = gradients[self.position] + (self.factor - 1) * self.term.evaluate(*given)
            return tuple(gradients)

        backward.gradients_for = self.formula.backward.gradients_for
        return gp.from_numpy(self.formula.forward, backward)

    def values(self, term, arguments):
        arrays = [x.detach().numpy() for x in arguments]
        outputs = self.formula.forward(*arrays)
        rng = np.random.default_rng(0)
        cotangents = [rng.normal(size=np.shape(y)) for y in (outputs if isinstance(outputs, tuple) else [outputs])]
        return term.evaluate(*cotangents, *arrays)

    def changes(self, arguments):
        """Whether the term is more than rounding at these arguments."""
        return bool(np.abs(self.values(self.term, arguments)).max() > 1e-9)

    def equals(self, arguments):
        """The terms that have its values, as the two of a symmetric quadratic form do."""
        own, terms = self.values(self.term, arguments), self.formula.terms(self.name)
        return [each for each in terms if np.allclose(self.values(each, arguments), own, rtol=1e-9, atol=0)]

    def judge(self, result, equals=()):
        """Whether the message names the "right" cause, "none", or a "wrong" one."""
        causes = [note.removeprefix("likely cause: ") for note in result.notes if note.startswith("likely cause")]
        if not causes:
            return "none"
        label = result.findings[self.name].label
        on_term = {0: "lacks the term", 2: "has 2x the term", -1: "has the wrong sign on the term"}[self.factor]
        on_whole = {0: "is zero", 2: "is 2x too large", -1: "has the wrong sign"}[self.factor]
        right = [f"{label} {on_term}  {term.text}" for term in (self.term, *equals)]
        if len(self.formula.terms(self.name)) == 1:
            right.append(f"{label} {on_whole}")
        return "right" if len(causes) == 1 and causes[0] in right else "wrong"


def mutants(name):
    formula = gp.derive(name, **CONSTANTS.get(name, {}))
    inputs = [argument.name for argument in formula.arguments if argument.kind == "input"]
    for position, argument in enumerate(inputs):
        for term in formula.terms(argument):
            for factor in CHANGES.values():
                yield Mutant(formula, position, argument, term, factor)
