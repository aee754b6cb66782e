"""Holds what the prover prints against the interpreter: closed forms, true claims, and near misses of both."""

import ast
import contextlib
import random
import re
from collections import Counter
from itertools import pairwise

import gradproof as gp
from gradproof.symbolic.closed import closed_gradient, supporting_forms
from gradproof.symbolic.notation import show_equation
from tests.fuzz.formulas import point
from tests.fuzz.interpreter import Formula, Run, read
from tests.fuzz.numbers import Dual, Number, Undefined, Unwieldy
from tests.fuzz.values import duals

POINTS = 5
SLIPS = [
    *[(" < ", " <= "), (" <= ", " < "), (" > ", " >= "), (" >= ", " > "), (r" \+ ", " - "), (r"\bsum\b", "mean")],
    *[(r"\bN\b", "max(N, 2)"), (r"\bN\b", "min(N, 3)"), (r"\bM\b", "N"), (r" in [^,]*,", ","), (r"\babs\b", "")],
    (r"where\([^(),]*,", "where(1 > 0,"),
    (r"(\w\[[\w, ]+\])", r"where(\1 == 0, 1, \1)"),
]
NEAR_MISSES = [
    *SLIPS[:6],
    SLIPS[-1],
    # A wrong offset, start or boundary.
    *[(r"([-+]) 1\b", r"\1 2"), (r"([-+]) 2\b", r"\1 1"), (r" [-+] [12DP]\b", ""), (r">= (\d)", r"!= \1")],
    *[(r", 0\)", ", 1)"), (r", [1b]\)", ", 0)"), (r"\bJ\b(?!\])", "(J - 1)"), (r"\bM - 1 - ", "")],
    *[(r"(\w+\[t\])", rf"where(t == {step}, 0, \1)") for step in ("0", "J - 1")],
    # What shows only on a long axis.
    *[(r"\bJ\b(?!\])", "min(J, 6)"), (r"\[t\]", "[min(t, 4)]"), (r"(\w+\[t\])", r"where(t == 5, 0, \1)")],
    # A wrong sign, array, stride, order or function.
    *[(" - ", " + "), (r"\bd[hfg]\[", "dy["), (r"\b[SD] \* ", ""), (r"\[(\w), (\w)\]", r"[\2, \1]")],
    *[(" and ", " or "), (" or ", " and "), (r"\bprod\b", "sum"), (r"\bfloor\b", "round"), (r"\babs\b", "")],
    *[(r"tan\(atan\b", "atan(tan"), (r"\bdigamma\b", "lgamma")],
]
ASSUMPTIONS = ["x[q] > 0", "x[q] < 0", "x[q] != 0", "N > 2", "sum(q, x[q]) == 0"]
ON_SIZES = ["min(N, 2) = 2", "max(N - 2, 0) = N - 2", "sum(k in N - 2, 1) = N - 2", "sum(k in 1, x[k]) = x[0]"]


def check_proofs(text, seed):
    """Returns a count of what was compared."""
    rng, tally = random.Random(seed), Counter()
    stated = rng.sample(ASSUMPTIONS, rng.choice([0, 0, 0, 1, 2]))
    text = "\n".join([text, *(f"assume {each}" for each in stated)])
    derivation, formula = gp.derive(text), Formula(text)
    points = [point(formula, rng, plain=True) for _ in range(POINTS)]
    closed = closed_gradient(derivation.formula, rng.choice(formula.inputs))
    forms, arrays = [closed, *supporting_forms(derivation.formula, [closed])], derivation.gradient.formula.arrays
    equations = [show_equation(form.definition.head, form.definition.body, arrays) for form in forms]
    printed = equations[0]
    name = rng.choice(list(formula.definitions))
    head = f"{name}[{', '.join('ab'[: len(formula.shapes[name])])}]".removesuffix("[]")
    claims = [slipped(printed, rng), rng.choice([*ON_SIZES, f"diff({head}, x[p]) = 0", f"d{head} = 0", printed])]
    try:
        for form, equation in zip(forms, equations, strict=True):
            if form.proved:
                tally["closed forms"] += holds(formula, equation, [*stated, *form.assumes], points)
        if rng.random() < 0.2:
            tally["reports"] += bool(derivation.report())
        for claim in claims:
            try:
                proof = derivation.prove(claim)
            except gp.FormulaError:
                assert not (closed.proved and claim == printed) or "_total" in claim, "a closed form does not read back"
                continue
            if proof:
                tally["proofs"] += holds(formula, proof.claim, [*stated, *proof.assumes], points)
            elif proof.counterexample:
                assert not (closed.proved and not closed.assumes and claim == printed), proof
                tally["refutations"] += fails(formula, proof.claim, proof.counterexample)
                if proof.exception:
                    tally["exceptions"] += holds(formula, proof.claim, [*stated, *elsewhere(proof.exception)], points)
    except Exception as error:
        error.add_note(f"{text}\nseed {seed}: {printed}; {claims}")
        raise
    return tally


def check_claims(text, seed):
    """The claim that ends the text, which is true, then the text with a slip in the claim, and with one anywhere."""
    rng, tally = random.Random(seed), Counter()
    declared, rest = re.fullmatch(r"((?:(?:input|data|const) .*\n)*)((?s:.*))", text).groups()
    defined, claim = rest.rsplit("claim ", 1)
    misses = [f"{defined}claim {slipped(claim, rng, NEAR_MISSES)}", slipped(rest, rng, NEAR_MISSES)]
    tally["true claims"] += 1
    tally[f"true claims {judged(text, rng, tally, is_true=True)}"] += 1
    for miss in misses:
        with contextlib.suppress(gp.FormulaError):
            tally[f"near misses {judged(declared + miss, rng, tally)}"] += 1
    return tally


def judged(text, rng, tally, *, is_true=False):
    """The status of the claim, once the interpreter has agreed with it, as typed and as printed."""
    derivation, formula, typed = gp.derive(text), Formula(text), text.rsplit("claim ", 1)[1]
    points = [each for _ in range(POINTS + 3) if admits(derivation, each := point(formula, rng, plain=True))]
    try:
        (proof,) = derivation.proofs
        if is_true:
            holds(formula, typed, [], points)
        if proof:
            tally["proofs"] += max(holds(formula, each, proof.assumes, points) for each in (typed, proof.claim))
        elif proof.counterexample:
            # Of a chain, the step that is named must be the one that fails there.
            step = int(re.search(r"\d+", proof.step)[0]) if proof.step else 1
            link = " = ".join(typed.split(" = ")[step - 1 :][:2])
            if proof.exception:
                tally["exceptions"] += holds(formula, link, elsewhere(proof.exception), points)
            tally["refutations"] += fails(formula, link, proof.counterexample)
        if rng.random() < 0.1:
            tally["reports"] += bool(derivation.report())
    except Exception as error:
        error.add_note(text)
        raise
    return proof.status


def elsewhere(exception):
    """The conditions under which a claim that "holds except where ..." is said to hold."""
    parts, conditions, is_assumed = [""], [], False
    for piece in exception.removeprefix("holds except where ").split(", "):
        is_open = sum(map(parts[-1].count, "([")) > sum(map(parts[-1].count, ")]"))
        if is_open or piece.isidentifier():
            parts[-1] += f", {piece}"
        else:
            parts.append(piece)
    for part in parts[1:]:
        if is_assumed := is_assumed or part.startswith("assuming "):
            conditions.append(part.removeprefix("assuming "))
        elif tie := re.match(r"(?:or )?(am..\((.*)\)) is tied", part):
            *binders, term = map(ast.unparse, read(tie[1]).args)
            conditions.append(f"sum({', '.join(binders)}, where({term} == {tie[1]}, 1, 0)) == 1")
        else:
            place = read(part.removeprefix("or ").partition(" for some ")[0].replace(" = ", " != "))
            test, *guards = map(ast.unparse, place.values if isinstance(place, ast.BoolOp) else [place])
            conditions.append(f"{test} where {' and '.join(guards)}" if guards else test)
    return conditions


def admits(derivation, at):
    """Whether the formula may be called at these sizes."""
    return all(length >= 0 for shape in derivation.shapes(at.sizes).values() for length in shape)


def slipped(claim, rng, kinds=SLIPS):
    slips = [(match, new) for old, new in kinds for match in re.finditer(old, claim)]
    match, new = rng.choice(slips or [(re.search("$", claim), " + 1")])
    return claim[: match.start()] + match.expand(new) + claim[match.end() :]


def differs(run, sides, at):
    """Whether any side of a chain differs from the next."""
    gaps = [(run.value(left, at) - run.value(right, at)).value for left, right in pairwise(sides)]
    return any(gap.size > 1e-45 * gap.stray for gap in gaps)


def is_trusted(run):
    """False if a test was decided by the last of the interpreter's digits."""
    return run.margin == 0 or run.margin > 1e-45


def holds(formula, claim, assumes, points):
    """Asserts the claim wherever its assumptions hold and it is defined. Returns whether there was such a place."""
    both, checked = read(claim.replace(" = ", ", ")), False
    for each in points:
        run = Run(formula, each.sizes, {name: duals(array) for name, array in each.arrays.items()})
        free = run.free_indices(both)
        for at in run.every(free, {}):
            try:
                is_wrong = all(is_met(run, condition, at) for condition in assumes) and differs(run, both.elts, at)
            except (Undefined, Unwieldy, OverflowError):
                continue
            assert not (is_wrong and is_trusted(run)), f"proved, assuming {assumes}, but false: {claim}; {at}; {each}"
            checked = True
    return checked


def is_met(run, condition, at):
    """`test where guard and guard`, for all values of the indices that the claim does not fix."""
    tests = read(condition.replace(" where ", ", ") + ",")
    test, *guards = tests.elts
    if guards and isinstance(guards[0], ast.BoolOp) and isinstance(guards[0].op, ast.And):
        guards = guards[0].values[::-1]
    try:
        ranges = {name: size for name, size in run.free_indices(tests).items() if name not in at}
        places = [each for each in run.every(ranges, at) if all(run.holds(guard, each) for guard in guards)]
        return all(run.holds(test, each) for each in places)
    except LookupError:  # an index that is only a number here, whose range the condition leaves to the formula
        return False


def fails(formula, claim, found):
    """Asserts that the sides differ at the counterexample. Returns False if the interpreter cannot tell."""
    sizes = {name.replace("...", "Batch"): size for name, size in found.sizes.items()}
    run = Run(formula, sizes | found.constants, {})
    indices = {name.replace("...", "batch"): value for name, value in found.indices.items()}
    for name in [*formula.kinds, *(f"d{name}" for name in formula.outputs)]:
        unread = 0 if formula.kinds.get(name) in ("index", "noise") else 1
        run.arrays[name] = {at: Dual(Number(found.values.get((name, at), unread), 0.0)) for at in run.places(name)}
    try:
        is_wrong = differs(run, read(claim.replace(" = ", ", ")).elts, indices)
    except (Undefined, Unwieldy, OverflowError):
        return False
    is_visible = len(found.left) < 30 and run.largest / run.smallest < 1e30
    assert is_wrong or not is_trusted(run) or not is_visible, f"refuted, but true: {claim}; {found}"
    return is_wrong
