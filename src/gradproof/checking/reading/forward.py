"""The forward pass of a call, at the path that its example takes, as a derivation."""

from dataclasses import replace

from gradproof.checking.layers.pytorch.running.call import Call
from gradproof.checking.reading.signature import Signature
from gradproof.errors import FormulaError
from gradproof.symbolic.derivation import Derivation
from gradproof.symbolic.parse import parse
from gradproof.symbolic.reading.program import Program, Unreadable
from gradproof.symbolic.reading.sizes import Region, as_test
from gradproof.symbolic.reading.written import written


def derivation_of(signature: Signature, call: Call, *, as_autograd: bool, steps: int) -> tuple[Derivation, list[str]]:
    """Of the layer or its reference, which has to be isolated. Also gives the name of each slot in the formula."""
    region = replace(signature.whole, by_remainder=False)
    while True:
        program = signature.program(call, region, region.at(signature.example) or {}, as_autograd=as_autograd)
        if program.error:
            raise program.error
        if as_autograd and program.has_own_rule and call is not signature.call:
            raise Unreadable("the reference has a rule of its own for its gradient")
        before, region = region, _taken(signature, region, program)
        if region.names == before.names:
            text, names = written(program, region, steps)
            try:
                return Derivation(parse(text, call.name, "<traced>"), text), [names[slot.name] for slot in call.slots]
            except FormulaError as error:  # It is past a limit of the language.
                raise Unreadable(error.cause) from None


def _taken(signature: Signature, region: Region, program: Program) -> Region:
    """Up to the first guard that makes a size a multiple of a new one."""
    for test in (*signature.ties(program), *(as_test(guard.test, program.symbols) for guard in program.guards)):
        before, parts = region, region.given(test)
        if not (parts := [each for each in parts if each.at(signature.example) is not None]):
            raise Unreadable("its tests on sizes cannot be solved")
        region = parts[0]
        if region.names != before.names:
            break
    return region
