"""Telling a layer that declines from one that crashes."""

import dis
import re

from gradproof.checking.layers.pytorch.passes import WrongShape
from gradproof.errors import UsageError

UNSUPPORTED = re.compile(
    r"(not|n't) (yet |currently )?(implement|support)|unsupported|unimplemented|(must|to) be contiguous", re.I
)
REQUIRED = re.compile(
    r"\b(must|should|needs?|requires?|required|ha(s|ve) to|supported|supports?|contiguous|aligned|multiple of|divisible"
    r"|only (works?|handles?|accepts?|takes?|once|for|with)|(can|may) only|cannot (handle|be|take|run)|not allowed)\b",
    re.I,
)
"""torch and Python word their own crashes like this too, so it counts only after `raise` or `assert`."""
REWRITTEN = re.compile(r"(^|\n)assert .*", re.S)
"""What pytest adds to the message of an `assert`."""


def is_refusal(error: Exception) -> bool:
    """Whether the error says what is unsupported or required."""
    if isinstance(error, WrongShape):
        return False
    message = REWRITTEN.sub("", str(error))
    if isinstance(error, NotImplementedError | UsageError) or UNSUPPORTED.search(message):
        return True
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    is_deliberate = trace is not None and dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    return is_deliberate and bool(REQUIRED.search(message))
