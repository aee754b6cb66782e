"""What the printers must know of a formula."""

from itertools import chain, count

import sympy
from sympy import Expr

from ..formula import Formula, as_written
from ..indices import symbol_names
from ..nodes import BATCH, Delta, Element, Index
from ..notation import axes_under
from ..reverse import Gradient
from ..subscripts import unfloored
from .arrange import Arranger

BATCH_LETTERS = "batuvwz"
"""For the index written `...`. The engine picks none of them for an index of its own."""


class Vocabulary:
    def __init__(self, formula: Formula, gradient: Gradient) -> None:
        self.formula = formula
        self.arrays = {**gradient.formula.arrays, **{let.name: let for let in formula.lets}}
        self.gradients = {name: of for of, name in gradient.names.items()}
        """For each gradient, what it is the gradient for."""
        self.totals = {step.cotangent.name: step.result.name for step in gradient.steps}
        self.totals = {name: of for name, of in self.totals.items() if name not in self.gradients}
        """The same for an output that is also read, whose whole gradient is more than its cotangent."""
        self.arranged = Arranger(list(self.arrays), {*self.gradients, *self.totals})
        bodies = [as_written(each) for each in (*formula.definitions, *formula.lets)]
        heads = [each.head for each in (*formula.definitions, *formula.lets)]
        claims = [side for claim in formula.claims for side in claim.sides]
        taken = {*formula.names, *symbol_names(*bodies, *heads, *claims, *formula.assumptions)}
        self.has_pi = any(each.has(sympy.pi, sympy.erf) for each in (*bodies, *claims, *formula.assumptions))
        """Whether the number can appear, so that no array may look like it."""
        self.loss = next((letter for letter in "LJCE" if letter not in taken), "L")
        """The letter for the loss outside the formula, which must not look like an output called L."""
        letters = chain(BATCH_LETTERS, (f"b{n}" for n in count(1)))
        self.batch = next(letter for letter in letters if not {letter, letter.upper()} & taken)

    def name(self, symbol: sympy.Symbol) -> str:
        """With a letter for `...`: small for the index, capital for its size."""
        return str(symbol.name).replace(BATCH.name, self.batch if isinstance(symbol, Index) else self.batch.upper())

    def subscript(self, expr: Expr) -> Expr:
        """Arranged, and without the floors that the parser put on values which are whole already."""
        return self.arranged(unfloored(expr, self.arrays))

    def is_evident(self, index: Index, body: Expr) -> bool:
        """Whether an index runs over a whole axis in `body`, so that its range need not be stated."""
        if any(entry.has(index) for entry in body.atoms(Element)):
            return axes_under(index, body, self.arrays) == {index.size}
        pairs = (delta.args for delta in body.atoms(Delta) if index in delta.args)
        return any(all(isinstance(side, Index) and side.size == index.size for side in pair) for pair in pairs)
