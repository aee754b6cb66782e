"""Telling a layer that declines from one that crashes."""

import dis
import re

from gradproof.checking.layers.pytorch.running.passes import Pass, WrongShape
from gradproof.checking.layers.pytorch.tape.operators import is_freed
from gradproof.errors import UsageError

UNSUPPORTED = re.compile(
    r"(not|n't) (yet |currently )?(implement|support)|unsupported|unimplemented|(must|to) be contiguous", re.I
)
REQUIRED = re.compile(
    r"\b(must|should|needs?|requires?|required|ha(s|ve) to|supported|supports?|contiguous|aligned|multiple of|divisible"
    r"|only (works?|handles?|accepts?|takes?|once|for|with)|(can|may) only|cannot (handle|be|take|run)|not allowed"
    r"|incompatible|expect(s|ed) an?)\b",
    re.I,
)
"""torch and Python word their own crashes like this too, so it counts only after `raise` or `assert`."""
REWRITTEN = re.compile(r"(^|\n)assert .*", re.S)
"""What pytest adds to the message of an `assert`."""


def is_refusal(error: Exception) -> bool:
    """Whether the error says what is unsupported or required."""
    if isinstance(error, WrongShape):
        return False
    if "is_refusal" in vars(error):  # It comes from another process, where its traceback was.
        return bool(vars(error)["is_refusal"])
    message = REWRITTEN.sub("", str(error))
    if isinstance(error, NotImplementedError | UsageError):
        return True
    says_unsupported = bool(UNSUPPORTED.search(message))
    if says_unsupported and isinstance(error, RuntimeError):  # A check in C++. Python's own slips have other types.
        return True
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    is_deliberate = trace is not None and dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    if trace and trace.tb_frame.f_globals.get("__name__", "").startswith("jax."):  # It checks shapes in Python.
        return is_deliberate and says_unsupported
    return is_deliberate and (says_unsupported or bool(REQUIRED.search(message)))


def require_memory(layer: str, run: Pass) -> None:
    if any(map(is_freed, (*run.fed, *run.native))):
        raise UsageError(
            f"{layer} frees the memory of a tensor that it is given or returns; check it with that turned off"
        )
