"""Formula text to a validated `Formula`."""

from .statements import parse, parse_claim

__all__ = ["parse", "parse_claim"]
