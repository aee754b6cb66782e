"""The labelled claims: those of the corpus, and those in claims.toml."""

import tomllib
from functools import cache
from pathlib import Path

from gradproof.symbolic.parse import parse

HERE = Path(__file__).parent
CATALOGUE = sorted((HERE.parents[1] / "derivations").glob("*.grad"))
STATUS = {"true": "proved", "false": "refuted", "kinked": "refuted", "undecided": "undecided", "beyond": "undecided"}

formula = cache(parse)


def labelled(path):
    """Each claim, with the name and text of its formula and its label."""
    tables = tomllib.loads(path.read_text(encoding="utf-8"))
    return [
        (name, table["text"], claim, label)
        for name, table in tables.items()
        for label in STATUS
        for claim in table.get(label, ())
    ]


CORPUS = labelled(HERE.parent / "corpus" / "formulas.toml")
PAPERS = labelled(HERE.parent / "corpus" / "papers.toml")
FURTHER = labelled(HERE / "claims.toml")
