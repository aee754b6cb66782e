"""Formula text to a validated `Formula`."""

from .claims import parse_claim
from .statements import parse

__all__ = ["parse", "parse_claim"]
