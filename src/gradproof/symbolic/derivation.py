"""`derive`, and the object that it returns."""

import difflib
import math
import numbers
import os
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, lru_cache, wraps
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import sympy

from ..catalogue import SUFFIX, catalogue, read_formula
from ..errors import FormulaError, SlowFormulaWarning, UsageError
from .domains import Domain, domain, violations
from .emit.function import default_of
from .emit.interface import read_sizes
from .emit.module import Emitter
from .emit.spellings import Target
from .formula import Argument, Formula, Item, axis_sizes
from .nodes import BATCH, names_in
from .notation import show, show_definition, show_formula
from .parse import parse, parse_claim
from .relax import relaxed, surrogate_inputs, under_other_clips
from .reverse import Gradient, reverse
from .terms import parts_of_slopes, returning, terms_of
from .workload import MAX_WORKLOAD, workload

if TYPE_CHECKING:
    from ..document.model import Document
    from .prove import Proof


def derive(source: "str | os.PathLike[str] | Derivation", /, **constants: float) -> "Derivation":
    """Derive a formula: a catalogue name, a path to a .grad file, or the text itself. Keywords set its constants."""
    derivation = source if isinstance(source, Derivation) else _derived(*_located(source))
    return _with_constants(derivation, constants) if constants else derivation


@lru_cache(maxsize=128)
def _derived(text: str, name: str, file: str) -> "Derivation":
    formula = parse(text, name, file)
    if (count := workload(formula)) > MAX_WORKLOAD:
        limit = f"Past {MAX_WORKLOAD}, its derivatives and its report may each take over 10 s."
        warnings.warn(f"{file} has {count:,} operations. {limit}", SlowFormulaWarning, stacklevel=3)
    return Derivation(formula, text)


def _located(source: object) -> tuple[str, str, str]:
    """The formula's text, its name, and the file to name in errors."""
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"expected a catalogue name, a path or formula text, not {type(source).__name__}")
    if isinstance(source, str) and ("\n" in source.strip() or ("=" in source and not source.endswith(SUFFIX))):
        return source, "formula", "<formula>"
    known = catalogue()
    path = known[source] if isinstance(source, str) and source in known else Path(source)
    if isinstance(source, str) and not path.suffix and len(path.parts) <= 1:
        close = difflib.get_close_matches(source.lower(), known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"Give a name from `gradproof list`, or a {SUFFIX} file."
        raise UsageError(f"no formula named {source!r} in the catalogue. {hint}")
    return read_formula(path), path.stem, str(path)


def _with_constants(derivation: "Derivation", values: Mapping[str, float]) -> "Derivation":
    formula = derivation.formula
    defaults = {constant.name: constant.default for constant in formula.constants}
    sizes = {constant.name: constant.symbol for constant in formula.constants if constant.symbol.is_integer}
    for keyword, value in values.items():
        # A constant called `lambda` can be passed only as `lambda_`.
        name = keyword if keyword in defaults else keyword.removesuffix("_")
        if name not in defaults:
            raise UsageError(f"{formula.name} has no constant {keyword}; it has {', '.join(defaults) or 'none'}")
        if not isinstance(value, numbers.Real) or not np.isfinite(float(value)):
            raise UsageError(f"the constant {name} must be a finite real number, not {value!r}")
        defaults[name] = sympy.Rational(Fraction(repr(float(value))))
        if name in sizes and not (defaults[name].is_Integer and defaults[name] >= 0):
            raise UsageError(f"the constant {name} is a size, so it must be a whole number, 0 or more, not {value!r}")
    # Code and proofs rest on a size constant's being positive, so at 0 the formula is read again without that.
    if any(defaults[name] == 0 and symbol.is_positive for name, symbol in sizes.items()):
        zeros = [name for name, symbol in sizes.items() if defaults[name] == 0 or not symbol.is_positive]
        try:
            file = next((claim.place.file for claim in formula.claims), formula.name)
            formula = parse(derivation.text, formula.name, file, zeros)
        except FormulaError as error:
            raise UsageError(f"in {formula.name}, {error.cause}") from None
    constants = tuple(replace(each, default=defaults[each.name]) for each in formula.constants)
    changed = dict[Item, Item](zip(formula.constants, constants, strict=True))
    passages = (replace(each, items=tuple(changed.get(item, item) for item in each.items)) for each in formula.passages)
    return Derivation(replace(formula, constants=constants, passages=tuple(passages)))


@dataclass(frozen=True)
class Term:
    """One summand of a gradient."""

    gradient: str
    """The entry that it is a part of, such as `dx[i, j]`."""
    text: str
    evaluate: Callable[..., Any]
    """In NumPy; takes what `backward` takes."""


class Derivation:
    """A formula with its derivatives. Its functions take NumPy arrays, and the constants as keywords."""

    def __init__(self, formula: Formula, text: str | None = None) -> None:
        self.formula, self._text = formula, text
        self.name = formula.name
        self.arguments: tuple[Argument, ...] = formula.arguments
        self.outputs: tuple[str, ...] = formula.outputs
        self.constants = {constant.name: default_of(constant) for constant in formula.constants}
        self._emitter = Emitter(formula)
        functions = self._emitter.load("numpy")
        self.forward: Callable[..., Any] = functions["forward"]
        """`forward(*arguments)`: one array, or a tuple for several outputs."""
        self.backward: Callable[..., Any] = functions["backward"]
        """`backward(*cotangents, *arguments, wanted=None)`: a gradient for each input, or None if it is not wanted."""
        self.jvp: Callable[..., Any] = functions["jvp"]
        """`jvp(*tangents, *arguments)`, with one tangent for each input: shaped as `forward`."""
        self.double_backward: Callable[..., Any] = functions["double_backward"]
        """`double_backward(*cotangents of the gradients, *cotangents, *arguments)`: the backward of `backward`."""
        self._terms: dict[tuple[str, bool], tuple[Term, ...]] = {}

    def __repr__(self) -> str:
        return f"<Derivation {self.name}({', '.join(each.name for each in self.arguments)})>"

    @property
    def text(self) -> str:
        """The formula, as it can be saved in a .grad file."""
        return self._text or show_formula(self.formula)

    @cached_property
    def gradient(self) -> Gradient:
        """The derived formula, and the steps that led to it."""
        return reverse(self.formula)

    @cached_property
    def apply(self) -> Callable[..., Any]:
        """The formula as a torch layer, with backward, double backward and forward mode."""
        layer: Callable[..., Any] = self._emitter.load("torch")["apply"]
        return layer

    @cached_property
    def apply_jax(self) -> Callable[..., Any]:
        """The formula as a JAX `custom_vjp`, with backward and double backward."""
        if find_spec("jax") is None:
            raise UsageError('apply_jax needs JAX: pip install "gradproof[jax]"')
        layer: Callable[..., Any] = self._emitter.load("jax")["apply"]
        return layer

    def source(self, target: Target = "numpy") -> str:
        """The text of a standalone module."""
        if target not in get_args(Target):
            raise UsageError(f"the target is numpy, torch or jax, not {target!r}")
        return self._emitter.source(target)

    def sketch(self, inputs: Collection[str]) -> str:
        """The gradients for these inputs as a short PyTorch function, with no checks of its arguments."""
        return self._emitter.sketch(inputs)

    def closed_form(self, name: str) -> str:
        """The gradient for an input, in a short form that is proved, or else in the chain rule's steps.

        A last line gives the conditions of the proof, if it has any.
        """
        from .closed import closed_gradient

        derived, found = self.gradient.formula, closed_gradient(self.formula, name)
        needed = derived.needed_by(names_in(found.definition.body)) - self.formula.arrays.keys()
        steps = [*(each for each in derived.definitions if each.name in needed), found.definition]
        conditions = [f"# assuming {', '.join(found.assumes)}"] * bool(found.assumes)
        return "\n".join([*(show_definition(each, derived.arrays) for each in steps), *conditions])

    def prove(self, claim: str) -> "Proof":
        """Prove or refute `left = right` or a chain, for all sizes, values and free indices. Lets may come first."""
        from .prove import prove

        return prove(self.formula, parse_claim(claim, self.formula))

    @cached_property
    def proofs(self) -> "tuple[Proof, ...]":
        """One for each `claim` line, in order."""
        from .prove import prove

        return tuple(prove(self.formula, claim) for claim in self.formula.claims)

    @cached_property
    def document(self) -> "Document":
        """The report, before it is put in any format."""
        from .report import report

        return report(self.formula, self.proofs)

    def report(self, format: str = "text") -> str:
        """The derivation step by step, as "text", "markdown", "html" or "latex"."""
        from ..document.formats import FORMATS

        if format not in FORMATS:
            raise UsageError(f"the format is one of {', '.join(FORMATS)}, not {format!r}")
        return FORMATS[format](self.document)

    def _repr_html_(self) -> str:
        from ..document.html import fragment

        return fragment(self.document)

    def relaxed(self, *point: Any, **constants: float) -> Callable[..., Any]:
        """A forward function whose true gradient at these arguments is the declared one."""
        if len(point) != len(self.arguments):
            raise UsageError(f"{self.name} takes {len(self.arguments)} arguments, not {len(point)}")
        given = zip(point, self.arguments, strict=True)
        frozen = [np.array(value) for value, argument in given if argument.kind == "input"]

        @wraps(self.forward)
        def forward(*arguments: Any, **overrides: float) -> Any:
            return self._relaxed(*arguments, *frozen, **constants | overrides)

        return forward

    @cached_property
    def _relaxed(self) -> Callable[..., Any]:
        return Derivation(relaxed(self.formula)).forward

    @cached_property
    def surrogate_inputs(self) -> frozenset[str]:
        """The inputs whose gradient passes through a surrogate."""
        return surrogate_inputs(self.formula)

    @cached_property
    def clip_conventions(self) -> "tuple[Derivation, ...]":
        """The formula with each other slope for `clip` at its bounds: 0, then 1/2. Empty if it has no `clip`."""
        return tuple(map(Derivation, under_other_clips(self.formula)))

    def terms(self, name: str, *, finer: bool = False) -> tuple[Term, ...]:
        """The summands of the gradient for an input: one for each route, or if `finer` for each part of its slope."""
        if (name, finer) not in self._terms:
            gradient, routes = self.gradient, terms_of(self.gradient, self.formula, name)
            head = show(gradient.formula.defined[gradient.names[name]].head)
            self._terms[name, finer] = tuple(
                Term(head, show(term, gradient.formula.arrays), Derivation(returning(gradient, name, term)).forward)
                for route in routes
                for term in (parts_of_slopes(route) if finer else [route])
            )
        return self._terms[name, finer]

    def domain(self, name: str, given: Mapping[str, float] | None = None) -> Domain:
        """The bounds and kinks of an argument. `given` holds scalar arguments and sizes on which they may depend."""
        return domain(self.formula, name, {**self.constants, **(given or {})})

    def admits(self, *arguments: Any) -> bool:
        """Whether the arguments meet every `assume`."""
        if not self.formula.assumptions:
            return True
        found = self._violations(*arguments)
        return not any(each.any() for each in (found if isinstance(found, tuple) else [found]))

    @cached_property
    def _violations(self) -> Callable[..., Any]:
        return Derivation(violations(self.formula)).forward

    @cached_property
    def size_names(self) -> tuple[str, ...]:
        """The sizes that a caller is free to choose. `...` is one, if the formula has it."""
        sizes = [size for argument in self.arguments for size in argument.sizes if size.is_Symbol]
        return tuple(dict.fromkeys(size.name for size in sizes if size.name not in self.constants))

    def sizes_of(self, *arguments: Any) -> dict[str, Any]:
        """The free sizes, read off arrays or tensors; None stands for one left out. `...` is a tuple of lengths."""
        given = [(each, value) for each, value in zip(self.arguments, arguments, strict=True) if value is not None]
        found = read_sizes(given, self.formula.constants)
        return {name: found[name] for name in self.size_names if name in found}

    def shapes(self, sizes: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        """The shape of each argument and output. `...` is a length, or a tuple of them."""

        def lengths(parts: tuple[sympy.Expr, ...]) -> tuple[int, ...]:
            length = math.prod(self._length(size, sizes) for size in parts)
            return tuple(sizes["..."]) if parts == (BATCH,) and not isinstance(sizes["..."], int) else (length,)

        return {array.name: sum(map(lengths, axis_sizes(array)), ()) for array in self.formula.interface}

    def choices(self, name: str, sizes: Mapping[str, Any]) -> tuple[int, int | None]:
        """For an `index` argument, the end of its range and its sentinel."""
        (choices,) = (each.choices for each in self.arguments if each.name == name and each.choices is not None)
        return self._length(choices.size, sizes), choices.sentinel

    def _length(self, size: sympy.Expr, sizes: Mapping[str, Any]) -> int:
        known = {**self.constants, **sizes}
        if missing := sorted(symbol.name for symbol in size.free_symbols if symbol.name not in known):
            raise UsageError(f"{self.name} needs the size {missing[0]}")
        return int(size.xreplace({each: int(np.prod(known[each.name])) for each in size.free_symbols}))
