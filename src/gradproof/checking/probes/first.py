"""The first call at a shape, where an autotuner tries its kernels on the real buffers."""

from gradproof.checking.layers.pytorch.preparing.rehearsal import Rehearsal
from gradproof.checking.numerics.tensors import identical
from gradproof.checking.probes.base import Baseline, Failures


def first_call(plain: Baseline) -> Failures:
    """What trial runs leave behind. Later calls are the truth, if they agree with each other."""
    call, outputs, cotangents = plain.call, plain.outputs, plain.cotangents
    if not plain.start.hand_written:
        return
    seed = call.state.seed
    first = dict(enumerate(plain.gradients))
    if (rehearsal := getattr(call, "rehearsal", None)) and rehearsal.gradients:
        seed = Rehearsal.SEED
        outputs, names = rehearsal.outputs, [slot.name for slot in call.variables]
        cotangents = [v if used else None for v, used in zip(rehearsal.cotangents, plain.subject.used, strict=True)]
        first = {k: rehearsal.gradients[name] for k, name in enumerate(names) if name in rehearsal.gradients}
    later = []
    for _ in range(2):
        with call.state.seeded(seed):
            run = call.forward()
        later.append([y.clone() for y in run.outputs] + [g.clone() for g in run.backward(cotangents)])
        count = len(run.outputs)
        gradients = [first.get(k, g) for k, g in enumerate(later[0][count:])]
        if count != len(outputs) or all(map(identical, later[0], [*outputs, *gradients])):
            return
    if all(map(identical, *later)) and [y.shape for y in outputs] == [y.shape for y in later[0][:count]]:
        when = "in the first call, beside later ones"
        yield from plain.same(when, "forward", outputs, later[0][:count])
        yield from plain.same(when, "gradient", gradients, later[0][count:], cotangents)
