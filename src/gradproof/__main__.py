"""`python -m gradproof`."""

from .cli import main

main(prog_name="gradproof")
