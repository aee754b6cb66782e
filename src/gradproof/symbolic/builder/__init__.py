"""Making a valid `Formula`, from code or for the parser."""

from .expressions import Invalid
from .formulas import Builder

__all__ = ["Builder", "Invalid"]
