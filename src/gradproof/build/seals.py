"""Telling a file that `build` wrote from one that a user has since copied, moved or edited.

The mark of each file ends in a seal: a digest of its name and its text.
"""

import hashlib
import re
from pathlib import Path

from ..generated import MARK

_HEADING = re.compile(rf"({MARK}[^\n]*?Do not edit\.)( Seal [0-9a-f]{{12}}\.)?")


def sealed(name: str, text: str) -> str:
    """`name` is the file's path within reference/ or reports/."""
    plain = _HEADING.sub(r"\1", text, count=1)
    digest = hashlib.sha256(f"{name}\n{plain}".encode(errors="surrogateescape")).hexdigest()
    return _HEADING.sub(rf"\1 Seal {digest[:12]}.", plain, count=1)


def read(path: Path) -> str:
    """As text, so that a checkout with CRLF line ends counts as unchanged."""
    return path.read_text("utf-8-sig", "replace")


def has_seal(text: str) -> bool:
    return bool((heading := _HEADING.search(text)) and heading[2])


def is_intact(name: str, text: str) -> bool:
    return has_seal(text) and sealed(name, text) == text
