"""Every array operation, as NumPy and torch spell it. The two targets differ in nothing else."""

from dataclasses import dataclass
from typing import Literal

from ..functions import RULES
from ..nodes import COMPARISONS

Target = Literal["numpy", "torch"]

# How tightly Python binds each form.
COMPARISON, CONJUNCTION, SUM, PRODUCT, UNARY, POWER, ATOM = range(7)


@dataclass(frozen=True)
class Spelling:
    numpy: str
    """A format string over the operands and the operation's details."""
    torch: str = ""
    """Empty where it is the same."""
    noun: str = "value"
    """What to call a result that the formula does not name."""
    binds: int = ATOM
    needs: tuple[int, ...] = ()
    """For the leading operands, the loosest form that can stand there without brackets."""
    into: str = ""
    """NumPy's form that writes to `{out}`."""
    augmented: str = ""
    commutes: bool = False
    is_view: bool = False
    """It costs nothing, and so is written out at each use."""


def _arithmetic(symbol: str, ufunc: str, noun: str, binds: int) -> Spelling:
    into = f"np.{ufunc}({{0}}, {{1}}, out={{out}})"
    return Spelling(f"{{0}} {symbol} {{1}}", "", noun, binds, (binds, binds + 1), into, f"{symbol}=", symbol in "+*")


def _function(numpy: str, torch: str, noun: str) -> Spelling:
    return Spelling(f"{numpy}({{all}})", f"{torch}({{all}})", noun, into=f"{numpy}({{all}}, out={{out}})")


SPELLINGS: dict[str, Spelling] = {
    "name": Spelling("{text}", is_view=True),
    "negative name": Spelling("{text}", binds=UNARY, is_view=True),
    "transpose": Spelling("{0}.transpose{axes}", "{0}.permute{axes}", needs=(ATOM,), is_view=True),
    "matrix transpose": Spelling("{0}.mT", needs=(ATOM,), is_view=True),
    "expand": Spelling("{0}[{slots}]", needs=(ATOM,), is_view=True),
    "range": Spelling("call.range({0})", noun="positions"),
    "real": Spelling("call.real({0})"),
    "integer": Spelling("call.integer({0})"),
    "copy": Spelling("call.filled({all})"),
    "+": _arithmetic("+", "add", "total", SUM),
    "-": _arithmetic("-", "subtract", "difference", SUM),
    "*": _arithmetic("*", "multiply", "product", PRODUCT),
    "/": _arithmetic("/", "divide", "quotient", PRODUCT),
    "//": Spelling("{0} // {1}", noun="quotient", binds=PRODUCT, needs=(PRODUCT, UNARY)),
    "**": Spelling("{0} ** {1}", noun="power", binds=POWER, needs=(ATOM, UNARY)),
    "negate": Spelling("-{0}", "", "negated", UNARY, (POWER,), "np.negative({0}, out={out})"),
    "sqrt": _function("np.sqrt", "torch.sqrt", "root"),
    **{rule.name: _function(rule.numpy, rule.torch, rule.name) for rule in RULES.values()},
    **{test: Spelling(f"{{0}} {test} {{1}}", "", "test", COMPARISON, (SUM, SUM)) for test in COMPARISONS},
    "and": Spelling("{0} & {1}", "", "test", CONJUNCTION, (CONJUNCTION, SUM), commutes=True),
    "not": Spelling("~{0}", "", "test", UNARY, (ATOM,)),
    "where": Spelling("np.where({all})", "torch.where({all})", "chosen"),
    "keep": Spelling("_keep({all})", "torch.where({all}, 0)", "kept", into="_keep({all}, out={out})"),
    "sum": Spelling("{0}.sum(axis={axes})", "{0}.sum(dim={axes})", "summed", needs=(ATOM,)),
    "sum rows": Spelling("_sum_rows({0})", "{0}.sum(dim=0)", "summed", needs=(ATOM,)),
    "any": Spelling("{0}.any(axis={axes})", "{0}.any(dim={axes})", "test", needs=(ATOM,)),
    "amax": Spelling("{0}.max(axis={axes})", "{0}.amax(dim={axes})", "largest", needs=(ATOM,)),
    "amin": Spelling("{0}.min(axis={axes})", "{0}.amin(dim={axes})", "smallest", needs=(ATOM,)),
    "@": Spelling("{0} @ {1}", noun="summed", binds=PRODUCT, needs=(UNARY, UNARY)),
    "vecdot": Spelling("np.vecdot({all})", "torch.linalg.vecdot({all})", "summed"),
    "einsum": Spelling('np.einsum("{path}", {all})', 'torch.einsum("{path}", {all})', "summed"),
    "contract": Spelling('np.einsum("{path}", {all}, optimize=True)', 'torch.einsum("{path}", {all})', "summed"),
    "take": Spelling("np.take({0}, {1}, axis={axis})", "{0}[{skipped}{1}]", "picked", needs=(ATOM,)),
    "gather": Spelling("_gather({all})", noun="picked"),
    "scatter max": Spelling("_scatter({all}, how=np.maximum)", "_scatter_max({all})", "largest"),
    "scatter": Spelling("_scatter({all})", noun="scattered", into="_scatter({all}, out={out})"),
}
