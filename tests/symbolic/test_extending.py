"""What a developer adds: a row in a table, or a formula made from code."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sympy

import gradproof as gp
from gradproof.symbolic.builder import Builder, Invalid
from gradproof.symbolic.derivation import Derivation
from gradproof.symbolic.formula import Definition, Formula
from gradproof.symbolic.functions import Max
from gradproof.symbolic.nodes import Expect, Index, MissingRule, Node, Reduction, Sum, Where, compare, element

ROWS = {
    "functions.py": """
Exp2 = _row(
    "exp2", lambda u: (sympy.log(2) * Exp2(u),), "np.exp2", "torch.exp2", value=lambda u: 2**u,
    law=lambda algebra, u: algebra.exp(u * algebra.log(2 + 0 * u)),
)
""",
    "reducers.py": """
REDUCERS[type("Squares", (Reduction,), {})] = Reducer(
    "squares", lambda own, whole: 2 * own.body, lambda at, terms: at.arithmetic.sum(each * each for each in terms),
    lambda algebra, indices, body: _total(algebra, indices, body * body), "Q",
    "np.square({0}).sum(axis={axes})", "{0}.square().sum(dim={axes})", empty=0, signs=lambda terms: NONNEGATIVE,
)
""",
}
USE = """
import numpy as np, gradproof as gp
d, x = gp.derive("input x[N]\\noutput y = squares(i, j in 2, exp2(x[i]))"), np.array([0.5, -1])
np.testing.assert_allclose(d.forward(x), 2 * np.sum(4**x))
np.testing.assert_allclose(d.double_backward(np.ones(2), 1.0, x)[1], 2 * np.log(4) ** 2 * 4**x)
print(d.prove("dx[i] = 2 * dy * log(4) * 4^x[i]").status, d.prove("y = 0").status, "exp2" in d.report("latex"))
"""


def test_one_row_is_enough_for_a_function_or_a_reduction(tmp_path):
    package = shutil.copytree(Path(gp.__file__).parent, tmp_path / "gradproof")
    for name, rows in ROWS.items():
        with (package / "symbolic" / name).open("a", encoding="utf-8") as file:
            file.write(rows)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", USE], env=environment).split() == [
        b"proved",
        b"refuted",
        b"True",
    ]


@pytest.fixture
def parts():
    builder = Builder("norm")
    i = Index("i", builder.size("N"))
    return builder, i, builder.argument("x", [i.size])


@pytest.mark.parametrize("base", [Node, Reduction])
def test_a_node_without_a_row_raises(base, parts):
    builder, i, x = parts
    body = type("Novel", (base,), {})(x.at(i), i)
    with pytest.raises(Invalid, match="Novel is not a value"):
        builder.define("y", [i], body)
    unchecked = Derivation(Formula("f", (x,), (Definition("y", (i,), body, (1,)),), ("y",)))
    for stage in (lambda: unchecked.gradient, lambda: unchecked.forward(np.ones(2))):
        with pytest.raises(MissingRule, match="no rule for Novel"):
            stage()


def test_a_formula_made_from_code_is_the_one_that_its_text_gives(parts):
    builder, i, x = parts
    eps = builder.constant("eps", sympy.Rational(1, 8)).symbol
    r = builder.define("r", [], sympy.sqrt(Sum(x.at(i) ** 2, i) + eps))
    builder.define("y", [i], Where(compare(i, ">", 0), x.at(i - 1), 0) / r.at(), output=True)
    builder.claim(element("dr"), -Sum(element("dy", (i,)) * element("y", (i,)), i) / r.at())
    built = Derivation(builder.formula())
    typed = gp.derive("""input x[N]
        const eps = 1/8
        r = sqrt(sum(i, x[i]^2) + eps)
        output y[i in N] = where(i > 0, x[i - 1], 0) / r""")
    assert built.formula.definitions == typed.formula.definitions
    np.testing.assert_allclose(built.backward(np.ones(3), np.arange(3.0)), typed.backward(np.ones(3), np.arange(3.0)))
    assert "Claim 1: proved" in built.report()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda b, i, x: b.define("y", [], x.at(i)), "index i is not bound"),
        (lambda b, i, x: b.define("y", [i], x.at(i, i)), "x takes 1 subscript"),
        (lambda b, i, x: b.define("y", [i], x.at(i / 2)), "cannot be a subscript"),
        (lambda b, i, x: b.define("y", [i], element("z", (i,))), "unknown name z"),
        (lambda b, i, x: b.define("y", [i], x.at(i) * sympy.Symbol("c")), "unknown name c"),
        (lambda b, i, x: b.define("y", [i], Max(x.at(i))), "max takes 2 arguments"),
        (lambda b, i, x: b.define("y", [i], Expect(x.at(i))), "only in a claim"),
        (lambda b, i, x: b.define("y", [i], x.at(i) * 0.5), "Float is not a value"),
        (lambda b, i, x: b.define("y", [i], Sum(x.at(i) * Index("i", 2), Index("i", 2))), "listed twice"),
        (lambda b, i, x: b.define("y", [Index("N", 2)], x.at(0)), "N is taken"),
        (lambda b, i, x: b.define("dx", [i], x.at(i)), "x and dx are both declared"),
        (lambda b, i, x: b.define("y = 1; z", [i], x.at(i)), "cannot be a name"),
        (lambda b, i, x: b.argument("t", [i.size], "index"), "must have a range"),
        (lambda b, i, x: b.argument("w", [i.size], axes=[2]), "do not hold its 1 subscripts"),
        (lambda b, i, x: b.formula(), "no output"),
        (lambda b, i, x: (b.define("y", [i], x.at(i + 1), output=True), b.formula()), "leaves its axis"),
        (lambda b, i, x: (b.size("M"), b.define("y", [i], x.at(i), output=True), b.formula()), "M does not follow"),
    ],
)
def test_the_builder_refuses_what_the_language_does(misuse, message, parts):
    with pytest.raises(Invalid, match=message):
        misuse(*parts)
