"""The list of these cases, and what registers a faulty layer with its twin there."""

from functools import partial

from tests.corpus.case import Case
from tests.corpus.faults import pairs

CASES: list[Case] = []
pair = partial(pairs.pair, cases=CASES)
