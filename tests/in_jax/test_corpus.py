"""The corpus of JAX layers, with only the probe that each pair needs. benchmarks/check_jax.py runs them all."""

import numpy as np
import pytest

from tests.corpus import in_jax
from tests.corpus.in_jax import planted
from tests.corpus.verdicts import result_of

# One has a solver's loop and the other calls `eigh`.
NOT_REPLAYED = {"fixed_point", "eigenvalues"}


def result(case):
    np.random.seed(0)
    return result_of(
        case.fn, *case.args(), against=case.against, order=case.order, probes=[case.kind] * bool(case.kind)
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_fault_fails_and_its_twin_passes(dtype):
    passed = set()
    for case in in_jax.cases(dtype):
        if case.wrong:
            found = result(case)
            probes = {finding.probe or "" for finding in found.findings.values() if finding.verdict == "fail"}
            assert found.verdict == "fail" and probes <= {case.kind, "value_under_vjp"}, f"{case.name}: {found}"
        elif (layer := case.name.partition("/")[0]) not in passed:
            passed.add(layer)
            found = result(case)
            assert found.passed, f"{case.name}: {found}"
            truth = "finite differences in float64" if layer in NOT_REPLAYED else "a float64 replay"
            assert case.against or found.truth == truth, case.name


def test_a_planted_row_or_column_fails_in_bfloat16():
    faults = ["none", "row zeroed", "row doubled", "last column negated"]
    for case in planted.cases(128, "bfloat16", ["linear"], faults):
        np.random.seed(0)
        assert result_of(case.fn, *case.args(), probes=[]).verdict == ("fail" if case.wrong else "pass"), case.name
