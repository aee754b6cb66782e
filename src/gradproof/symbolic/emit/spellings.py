"""Every array operation, as NumPy, torch and JAX spell it. The targets differ in little else."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from ..functions import RULES, Rule
from ..nodes import COMPARISONS, Prod
from ..reducers import REDUCERS

Target = Literal["numpy", "torch", "jax"]

Scaling = Literal["same", "product", "quotient", "root", "odd", "own", "reciprocal", "many"]
"""How the magnitude of a result follows from those of the operands."""

# How tightly Python binds each form.
COMPARISON, CONJUNCTION, SUM, PRODUCT, UNARY, POWER, ATOM = range(7)

LOCALS = ("real", "integer", "device")
"""A function's own names for making a float, making an integer, and the device."""
IN_JAX = {"np": "jnp.", "scipy": "jax.scipy."}


@dataclass(frozen=True)
class Spelling:
    numpy: str
    """A format string over the operands and the operation's details, and the local names in `LOCALS`."""
    torch: str = ""
    """Empty where it is the same."""
    noun: str = "{0}"
    """What to call a result that the formula does not name, from the names of the operands."""
    binds: int = ATOM
    needs: tuple[int, ...] = ()
    """For the leading operands, the loosest form that can stand there without brackets."""
    into: str = ""
    """NumPy's form that writes to `{out}`."""
    augmented: str = ""
    commutes: bool = False
    is_view: bool = False
    """It costs nothing, and so is written out at each use."""
    is_borrowed: bool = False
    """It may share memory with its first operand, and is not to be written to."""
    scaling: Scaling = "same"
    jax: str = ""
    """Empty where it is NumPy's, with JAX's modules."""

    def template(self, target: Target) -> str:
        if target == "jax":
            return self.jax or re.sub(r"\b(np|scipy)\.", lambda module: IN_JAX[module[1]], self.numpy)
        return (target == "torch" and self.torch) or self.numpy

    @property
    def fills_out(self) -> bool:
        """Whether `into` always writes to `{out}`. To a helper that array may be a mere offer."""
        return self.into.startswith(("np.", "scipy.", "_sigmoid"))


def _arithmetic(symbol: str, ufunc: str, noun: str, binds: int, scaling: Scaling = "same") -> Spelling:
    text, into = f"{{0}} {symbol} {{1}}", f"np.{ufunc}({{0}}, {{1}}, out={{out}})"
    return Spelling(text, "", noun, binds, (binds, binds + 1), into, f"{symbol}=", symbol in "+*", scaling=scaling)


def _scaling(rule: Rule) -> Scaling:
    return "same" if rule.scales else "odd" if rule.is_odd else "own"


def _function(name: str, numpy: str, torch: str, scaling: Scaling) -> Spelling:
    # Of the helpers, only the sigmoid can write to a given array.
    into = f"{numpy}({{all}}, out={{out}})" if "." in numpy or numpy == "_sigmoid" else ""
    return Spelling(f"{numpy}({{all}})", f"{torch}({{all}})", f"{name}_{{0}}", into=into, scaling=scaling)


def _contraction(numpy: str, torch: str = "", **layout: Any) -> Spelling:
    return Spelling(numpy, torch, "sum_{0}_{1}", scaling="product", **layout)


def _running(ufunc: str, name: str, scaling: Scaling = "same") -> Spelling:
    numpy, torch = (f"_running({how}, {{0}}, {{axis}}, {{back}})" for how in (ufunc, f"torch.{name}"))
    return Spelling(numpy, torch, f"{name}_{{0}}", scaling=scaling, jax=f"jax.lax.{name}({{0}}, {{axis}}, {{back}})")


SPELLINGS: dict[str, Spelling] = {
    "name": Spelling("{text}", is_view=True),
    "signed number": Spelling("{text}", binds=UNARY, is_view=True),
    "size": Spelling("{text}", binds=SUM, is_view=True),
    "length": Spelling("{0}", noun="{index}_count"),
    "transpose": Spelling("{0}.transpose{axes}", "{0}.permute{axes}", needs=(ATOM,), is_view=True),
    "matrix transpose": Spelling("{0}.mT", needs=(ATOM,), is_view=True),
    "expand": Spelling("{0}[{slots}]", needs=(ATOM,), is_view=True),
    "slice": Spelling("{0}[{slots}]", needs=(ATOM,), is_view=True),
    "window": Spelling("_window({all})", noun="{0}_window", is_borrowed=True),
    "shifted": Spelling("_shifted({all}, axis={axis})", noun="{0}_shifted"),
    "packed": Spelling("_packed({0})", "{0}", needs=(ATOM,), is_borrowed=True, jax="{0}"),
    "all true": Spelling("np.ones({0}, np.bool_)", "torch.ones({0}, dtype=torch.bool, device={device})", "mask"),
    "range": Spelling("np.arange({0})", "torch.arange({0}, device={device})", "range_{0}"),
    "real": Spelling("{real}({0})"),
    "integer": Spelling("np.int64({0})", "{integer}({0})", jax="_integer({0})"),
    # A subscript that is computed from values is held in float64, which has NaN, until it is used.
    "wide": Spelling("np.array({0}, np.float64)", "_wide({0})", jax="_wide({0})"),
    "whole": Spelling("_whole({0})"),
    "truth": Spelling("np.bool_({0})", "torch.as_tensor({0}, device={device})", "mask"),
    # A number beside an array, in a function's arguments. NumPy takes it as it is.
    "real operand": Spelling("{0}", "{real}({0})", is_view=True),
    "integer operand": Spelling("{0}", "{integer}({0})", is_view=True),
    "list": Spelling("[{all}]", is_view=True),
    "tuple": Spelling("({all})", is_view=True),
    "copy": Spelling("np.full({1}, {0}, {real})", "_filled({1}, {real}({0}))", "filled"),
    "+": _arithmetic("+", "add", "{0}_plus_{1}", SUM),
    "-": _arithmetic("-", "subtract", "{0}_minus_{1}", SUM),
    "*": _arithmetic("*", "multiply", "{0}_{1}", PRODUCT, "product"),
    "/": _arithmetic("/", "divide", "{0}_over_{1}", PRODUCT, "quotient"),
    "//": Spelling("{0} // {1}", noun="{0}_over_{1}", binds=PRODUCT, needs=(PRODUCT, UNARY)),
    "**": Spelling("{0} ** {1}", noun="{0}_power", binds=POWER, needs=(ATOM, UNARY), scaling="own"),
    "negate": Spelling("-{0}", "", "minus_{0}", UNARY, (POWER,), "np.negative({0}, out={out})"),
    "sqrt": _function("sqrt", "np.sqrt", "torch.sqrt", "root"),
    **{
        rule.name: _function(rule.name, rule.numpy, rule.torch, _scaling(rule)) for rule in RULES.values() if rule.numpy
    },
    **{test: Spelling(f"{{0}} {test} {{1}}", "", "mask", COMPARISON, (SUM, SUM)) for test in COMPARISONS},
    "and": Spelling("{0} & {1}", "", "mask", CONJUNCTION, (CONJUNCTION, SUM), commutes=True),
    "not": Spelling("~{0}", "", "mask", UNARY, (ATOM,)),
    "where": Spelling("np.where({all})", "torch.where({all})", "masked_{1}"),
    "keep": Spelling("np.where({all}, 0)", "torch.where({all}, 0)", "masked_{1}", into="_keep_if({all}, {out})"),
    "keep scattered": Spelling(
        "_keep({all})", "torch.where({all}, 0)", "masked_{1}", into="_keep({all}, out={out})", jax="jnp.where({all}, 0)"
    ),
    **{
        each.name: Spelling(
            each.numpy, each.torch, f"{each.name}_{{0}}", needs=(ATOM,), scaling="many" if node is Prod else "same"
        )
        for node, each in REDUCERS.items()
        if each.numpy
    },
    "running sum": _running("np.add", "cumsum"),
    "running prod": _running("np.multiply", "cumprod", "own"),
    "running amax": _running("np.maximum", "cummax"),
    "running amin": _running("np.minimum", "cummin"),
    "others": Spelling("_product_of_others({0}, {axes})", noun="others_{0}", scaling="many"),
    "logdet": Spelling("_logdet({0})", noun="logdet_{0}", scaling="own"),
    "inv": Spelling("_inverse({0})", noun="inv_{0}", scaling="reciprocal"),
    "sum rows": Spelling("_sum_rows({0})", "{0}.sum(dim=0)", "sum_{0}", needs=(ATOM,), jax="{0}.sum(axis=0)"),
    "@": _contraction("{0} @ {1}", binds=PRODUCT, needs=(UNARY, UNARY)),
    "vecdot": _contraction("np.vecdot({all})", "torch.linalg.vecdot({all})"),
    "einsum": _contraction('np.einsum("{path}", {all})', 'torch.einsum("{path}", {all})'),
    "dots": _contraction('_dots("{path}", {all})', 'torch.einsum("{path}", {all})', jax='jnp.einsum("{path}", {all})'),
    "contract": _contraction('_contract("{path}", {all})'),
    "unleaked": Spelling('_unleaked({0}, "{path}", {rest})'),
    "take": Spelling("np.take({0}, {1}, axis={axis})", "{0}[{skipped}{1}]", "picked_{0}", needs=(ATOM,)),
    "gather": Spelling("_gather({all})", noun="picked_{0}"),
    "stack": Spelling(
        "np.stack([{all}], {axis})", "torch.stack([{all}], {axis})", "stacked", into="np.stack([{all}], {axis}, {out})"
    ),
    "overlay": Spelling("_overlay({all})", noun="spread_{1}", into="_overlay({all}, out={out})"),
    "scatter max": Spelling(
        "_scatter({all}, how=np.maximum)", "_scatter_max({all})", "amax_{1}", jax="_scatter_max({all})"
    ),
    "scatter": Spelling("_scatter({all})", noun="scattered_{1}", into="_scatter({all}, out={out})"),
}
