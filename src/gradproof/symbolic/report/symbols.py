"""How a formula's names are typeset. No two look alike."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import count, groupby

from ...document.characters import GREEK
from .boxes import LETTER_EM, Binding, Box, scripted

LONGEST_NAME = 40
"""A name cannot be broken across lines, so a longer one is cut short and numbered."""

_LETTERS = {
    **{spelling: f"\\{command}" for letter, command in GREEK.items() for spelling in (letter, command)},
    "eps": r"\varepsilon",
    "lambda_": r"\lambda",
    "ell": r"\ell",
}
_LETTER = "|".join([*sorted(_LETTERS, key=len, reverse=True), "[A-Za-z]"])
_DECORATED = re.compile(rf"({_LETTER})(?:_?(hat|bar|tilde))?(?:_?([0-9]+)|_([A-Za-z][A-Za-z0-9]*))?")


class Symbols:
    def __init__(self, names: Iterable[str], arrays: Iterable[str], *, has_pi: bool = True) -> None:
        """Where two names would look alike, the earlier keeps the look. `arrays` are those that take subscripts."""
        self._arrays = set(arrays)
        self._boxes: dict[str, Box] = {}
        self._used = {r"\delta", r"\pi"} if has_pi else {r"\delta"}
        for name in names:
            self[name]

    def __getitem__(self, name: str) -> Box:
        if name not in self._boxes:
            numbered = (upright(f"{name[:LONGEST_NAME]}…{n}") for n in count(1))
            spelled = upright(GREEK.get(name, name))
            options = [_decorated(name, name in self._arrays), spelled] if len(name) <= LONGEST_NAME else []
            free = (box for group in (options, numbered) for box in group if box and box.source not in self._used)
            self._boxes[name] = next(free)
            self._used.add(self._boxes[name].source)
        return self._boxes[name]


def _decorated(name: str, is_array: bool) -> Box | None:
    """A letter with an accent or a label, as in xhat, beta1 and W_q."""
    if not (found := _DECORATED.fullmatch(name)):
        return None
    letter, accent, number, label = found.groups()
    source = _LETTERS.get(letter, letter)
    box = Box(rf"\{accent} {source}" if accent else source, LETTER_EM * (1.4 if letter.isupper() else 1))
    if not (number or label):
        return box
    script = upright(label) if label else Box(f"({number})" if is_array else number, LETTER_EM * (len(number) + 1))
    return scripted(box, "^", script).bound(Binding.POWER) if is_array else scripted(box, "_", script)


def upright(name: str) -> Box:
    """An identifier as a word. GitHub's \\text takes no escapes, and pdflatex's \\mathrm nothing but ASCII."""
    runs = [("".join(run), is_ascii) for is_ascii, run in groupby(name, str.isascii)]
    source = "".join(rf"\{'mathrm' if is_ascii else 'text'}{{{run}}}" for run, is_ascii in runs).replace("_", r"\_")
    # In pdflatex, a letter of another script takes the room of its code point.
    width = sum(1 if unicodedata.normalize("NFD", c)[0].isascii() or c in GREEK else 8 for c in name)
    return Box(source, LETTER_EM * width)
