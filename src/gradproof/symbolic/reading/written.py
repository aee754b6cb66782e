"""A forward pass as a formula that a person can read."""

from dataclasses import replace

from ..formula import Formula
from ..notation import show_formula
from .draft import Draft
from .program import Program, Unreadable
from .reader import Reader, settled
from .sizes import Region


def written(program: Program, region: Region, steps: int) -> tuple[str, dict[str, str]]:
    """The text, and for each of the call's tensors its name there."""

    def read(draft: Draft) -> tuple[Formula, Draft]:
        reader = Reader(program, draft, {})
        names = reader.output_names()
        reader.arguments()
        reader.run(program.forward)
        for name, value in zip(names, program.outputs, strict=True):
            draft.output(name, reader.array(value))
        for test in region.tests:
            draft.builder.assume(test)
        formula = draft.builder.formula().pruned()
        return replace(formula, definitions=tuple(replace(each, written=None) for each in formula.definitions)), draft

    formula, draft = settled(region, [program], read, for_proof=False, steps=steps)
    if local := [source.name for source in draft.origins.values() if source.role == "local"]:
        raise Unreadable(f"it uses {local[0]}, a tensor that is not among its arguments")
    notes = "".join(f"# {note}\n" for note in draft.notes)
    return notes + show_formula(formula), {source.name: name for name, source in draft.origins.items()}
