"""Making a valid `Formula`, from code or for the parser."""

from .expressions import Invalid
from .formulas import Builder, claim_about

__all__ = ["Builder", "Invalid", "claim_about"]
