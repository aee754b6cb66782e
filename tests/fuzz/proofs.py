"""Holds what the prover prints against the interpreter: closed forms, near misses of them, and claims on sizes."""

import random
import re
from collections import Counter

import gradproof as gp
from gradproof.symbolic.closed import closed_gradient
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
    sides = closed.definition.head, closed.definition.body
    printed = show_equation(*sides, derivation.gradient.formula.arrays)
    name = rng.choice(list(formula.definitions))
    head = f"{name}[{', '.join('ab'[: len(formula.shapes[name])])}]".removesuffix("[]")
    claims = [slipped(printed, rng), rng.choice([*ON_SIZES, f"diff({head}, x[p]) = 0", f"d{head} = 0", printed])]
    try:
        if closed.proved:
            tally["closed forms"] += holds(formula, printed, [*stated, *closed.assumes], points)
        if rng.random() < 0.2:
            tally["reports"] += bool(derivation.report())
        for claim in claims:
            try:
                proof = derivation.prove(claim)
            except gp.FormulaError:
                assert not (closed.proved and claim == printed), "a closed form does not read back"
                continue
            if proof:
                tally["proofs"] += holds(formula, proof.claim, [*stated, *proof.assumes], points)
            elif proof.counterexample:
                assert not (closed.proved and not closed.assumes and claim == printed), proof
                tally["refutations"] += fails(formula, proof.claim, proof.counterexample)
    except Exception as error:
        error.add_note(f"{text}\nseed {seed}: {printed}; {claims}")
        raise
    return tally


def slipped(claim, rng):
    slips = [(match, new) for old, new in SLIPS for match in re.finditer(old, claim)]
    match, new = rng.choice(slips or [(re.search("$", claim), " + 1")])
    return claim[: match.start()] + match.expand(new) + claim[match.end() :]


def differs(run, left, right, at):
    gap = (run.value(left, at) - run.value(right, at)).value
    return gap.size > 1e-45 * gap.stray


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
                is_wrong = all(is_met(run, condition, at) for condition in assumes) and differs(run, *both.elts, at)
            except (Undefined, Unwieldy, OverflowError):
                continue
            assert not (is_wrong and is_trusted(run)), f"proved, assuming {assumes}, but false: {claim}; {at}; {each}"
            checked = True
    return checked


def is_met(run, condition, at):
    """`test where guard and guard`, for all values of the indices that the claim does not fix."""
    tests = read(re.sub(r" (where|and) ", ", ", condition) + ",")
    try:
        ranges = {name: size for name, size in run.free_indices(tests).items() if name not in at}
        places = [each for each in run.every(ranges, at) if all(run.holds(guard, each) for guard in tests.elts[:0:-1])]
        return all(run.holds(tests.elts[0], each) for each in places)
    except LookupError:  # an index that is only a number here, whose range the condition leaves to the formula
        return False


def fails(formula, claim, found):
    """Asserts that the sides differ at the counterexample. Returns False if the interpreter cannot tell."""
    run = Run(formula, {name.replace("...", "Batch"): size for name, size in found.sizes.items()}, {})
    indices = {name.replace("...", "batch"): value for name, value in found.indices.items()}
    for name in [*formula.kinds, *(f"d{name}" for name in formula.outputs)]:
        unread = 0 if formula.kinds.get(name) in ("index", "noise") else 1
        run.arrays[name] = {at: Dual(Number(found.values.get((name, at), unread), 0.0)) for at in run.places(name)}
    run.sizes = run.sizes | found.constants
    try:
        is_wrong = differs(run, *read(claim.replace(" = ", ", ")).elts, indices)
    except (Undefined, Unwieldy, OverflowError):
        return False
    is_visible = len(found.left) < 30 and run.largest / run.smallest < 1e30
    assert is_wrong or not is_trusted(run) or not is_visible, f"refuted, but true: {claim}; {found}"
    return is_wrong
