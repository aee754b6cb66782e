"""Python names for a formula's names, and its text as comments."""

import keyword
import textwrap
import unicodedata

from ..indices import fresh_name
from ..nodes import BATCH

_TAKEN = frozenset([*keyword.kwlist, "np", "scipy", "torch", "math", "call", "ctx", "Array", "Function", "Backward"])
_TAKEN |= {"forward", "backward", "jvp", "double_backward", "min", "max", "abs"}
COMMENT_WIDTH = 114


class Names(dict[str, str]):
    """Gives each name a distinct Python identifier on first use, and the same one afterwards."""

    def __missing__(self, name: str) -> str:
        self[name] = self.fresh("batch" if name == BATCH.name else name)
        return self[name]

    def fresh(self, wanted: str) -> str:
        # Python reads identifiers in this form, so two that differ in the formula can be one to it.
        wanted = unicodedata.normalize("NFKC", wanted)
        wanted = f"v{wanted}" if wanted.startswith("_") else f"{wanted}_" if wanted in _TAKEN else wanted
        name = fresh_name(wanted, set(self.values()))
        self[f"#{name}"] = name
        return name


def comment(text: str) -> str:
    lines = textwrap.wrap(text, COMMENT_WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(f"# {line}" for line in lines)
