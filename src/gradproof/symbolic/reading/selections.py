"""`x[mask]` has a length that depends on values. Where it is only changed entry by entry and put back, it need not."""

from dataclasses import replace

from .operators.elementwise import SCALARS
from .program import Program, Step, Value, values_in


def without_selections(program: Program) -> Program:
    """A selection keeps all entries, and is put back by a `where`. Any other use of it has no rule."""
    tensors = list(program.tensors)
    masks: dict[Value, list[Value]] = {}
    """For each selection, the masks that made it, which have to be the same."""

    def mask_in(step: Step) -> Value | None:
        indices = step.options.get("indices", ())
        mask: Value | None = indices[0] if len(indices) == 1 else None
        is_whole = mask is not None and len(tensors[mask].shape) == len(tensors[step.operands[0]].shape)
        return mask if mask is not None and is_whole and tensors[mask].kind == "boolean" else None

    def rewritten(step: Step) -> list[Step]:
        used = values_in(*step.operands, *step.options.values())
        selected = [value for value in used if value in masks]
        if not selected and step.operator == "index" and (mask := mask_in(step)) is not None:
            tensors[step.results[0]] = tensors[step.operands[0]]
            masks[step.results[0]] = [kept := Value(len(tensors))]
            tensors.append(tensors[mask])
            return [Step("clone", (mask,), {}, [kept], step.place), step._replace(operator="clone", options={})]
        if not selected:
            return [step]
        made = [mask for value in selected for mask in masks[value]]
        if step.operator == "copy_" and len(selected) == 2:
            masks[selected[0]] = made
            return [step]
        if step.operator in SCALARS and all(value in masks or not tensors[value].shape for value in used):
            masks[step.results[0]] = made
            tensors[step.results[0]] = tensors[step.results[0]]._replace(shape=tensors[selected[0]].shape)
            return [step]
        if "index_put" in step.operator and mask_in(step) is not None and selected == [step.options["values"]]:
            return [step._replace(options={**step.options, "selected_by": made})]
        if step.operator == "copy_":
            return [Step("a selection", (), {}, selected[:1], step.place), step]
        return [step._replace(operator=f"{step.operator} of a selection")]

    forward = [each for step in program.forward for each in rewritten(step)]
    backward = [each for step in program.backward for each in rewritten(step)]
    left = [value for value in (*program.outputs, *program.gradients.values()) if value in masks]
    forward += [Step("a selection", (), {}, [value], "the end") for value in left if value in program.outputs]
    backward += [Step("a selection", (), {}, [value], "the end") for value in left if value is not None]
    return replace(program, tensors=tensors, forward=forward, backward=backward)
