"""Every tuned number of `check`, with its reason. A unit is the machine epsilon of the working precision."""

# The rule for a pass.

CLOSE = 1 / 6
"""A claim this near the truth, relatively, is evidently neither zeroed nor doubled. Nor is it off by a quarter."""
DOUBLED = 1 / 2
"""The error of a doubled gradient, relative to what it claims. The truth's own error must be below this."""
MOST_COTANGENTS = 4
"""An entry of a vector is small by chance under one cotangent in twenty, so it gets further ones."""
SMALL_CALL = 2**18
"""Up to this many entries in the largest tensor, half precision gets a third cotangent whatever the first two show."""
IMBALANCE = 32
"""Outputs that move this many times further than is usual hide the others, so a further cotangent evens them out."""

# Allowances.

RESULT_UNITS = 2
"""Allowed on each entry outright: a result is rounded once, and often so are its last two factors."""
LIBRARY_UNITS, DOUBLE_UNITS = 8, 32
"""In float32 every allowance is this many times larger: library functions are a few units off, whereas half-precision
kernels compute in float32 and round once. In float64 the truth rounds as much as the layer."""
SAMPLE_FACTOR = 3
"""An entry is allowed this many times the largest deviation that sampling shows: about six standard deviations."""
SHORT_SUM = 4
"""A sum of n terms may be off by the root of n over this, in units of its accumulator. torch's softmax over a
vocabulary needs that: one large term swallows the small ones that follow it."""
OWN_UNITS = 64
"""A layer's own rounding counts up to this many times what is allowed outright on its largest entry: room for a
sequential float32 sum of a million terms. In half precision it counts once, so that a long sum there fails."""
CHOSEN_UNITS = 4
"""A format that only the backward pass chose may lose this many times as much."""
FLUSHED = 2.0**20
"""Outside float16, a value that is flushed to zero may afterwards have been multiplied by this much."""
CARRIED_UNDERFLOW = 2.0**-12
"""Underflow in a narrower format of the forward pass is allowed to a result up to this share of its largest entry."""
CONVERGENCE = 2.0**-16
"""Against a layer's own forward pass, a relative error below this is not reported. A solver that stops at a
tolerance is correct, and so is a constant typed to six digits."""
APPROX_RMS = 4
"""`approx` is relative to a tensor's larger entries: its largest, but no more than this many times their root mean
square."""

# Sampling of rounding errors.

LINEAR_UNITS = 256
"""The amplitude of simulated rounding, in units of the truth's own precision: above its noise, yet linear."""
MOST_AMPLITUDE = 2.0**-6
"""The same for a truth in half precision."""
SMOOTH = 2.0**10
"""Noise that is amplified more than this may have crossed a kink, and is run again to tell."""
MOST_SAMPLES, FEW_SAMPLES = 24, 4
"""For one term of an allowance. Any one sample may cancel by chance, so none is given up before the second figure."""
HOPELESS = 2.0**20
"""After n samples, an error of the nth root of this, times its allowance, is beyond what more samples could explain."""
NEIGHBOUR_UNITS, HALF_NEIGHBOUR_UNITS = 1024, 4
"""The distance of a neighbour: enough to part ties and to round every value anew, too little to leave the smooth
pieces that meet at the point."""
ROUGH, ROUGH_RANGE = 0.4, 8
"""A hidden kernel rounds to a format if, over half a unit of it, second differences are this share of first ones,
and within this factor of one unit of the result. For smooth layers and kinks the share stays below a quarter."""

# Kinks.

PATIENCE, SHORT_PATIENCE = 16, 3
"""Pairs of neighbours that may show nothing new before the search ends; fewer if there is no sign of any kink."""
MOST_NEIGHBOURS, NEIGHBOUR_WORK = 2048, 2**24
"""A tie among n entries takes n neighbours. Their number, and that times the entries, stay below these."""
CLEAR_SHARE = 1 / 16
"""A gradient that differs from its neighbours by this share of its peak is on a kink."""

# Finite differences.

QUICK_STEP, QUICK_TOLERANCE = 2.0**-26, 2.0**-20
"""The one-sided step in float64 that balances truncation and rounding, and the residual that it may leave."""
QUICK_TRIES = 3
"""A row can be level along one direction by chance."""
WILD = 32
"""A line says nothing if its bends are above one part in this many of its rise, and this many times its rounding."""
SWING_SHARES = (0.071, 0.137, 0.211, 0.291, 0.367, 0.413, 0.487)
"""Where on a refuting line the gradient is taken again. They are uneven, so that no period fits them all."""
SHIFT_POWER = 0.4
"""Lines that have to avoid a kink start aside, by the machine epsilon to this power: far more than their best step."""
MOST_LINES, LINE_WORK, FEW_LINES = 2000, 2**24, 32
"""Lines through groups of rows: their number, and that times the entries, stay below the first two. Any check may
take the last."""
MOST_UNRESOLVED = 8
"""Once this many rows cannot be seen even alone, the others are not tried."""
INDEPENDENT = 2.0**-18
"""If no step in float64 shows a slope, and one bounds it this far below the layer's usual one, there is none."""
FAR = 2.0**10
"""Outputs that stay the same to the bit when entries move this far do not depend on them."""
CONVERGES = 0.7
"""Secants over shrinking steps have a finite limit if each change is below this share of the last."""

# Replays.

REPLAY_STEPS = (2.0**-4, 2.0**-11)
"""A record must predict the layer this far away, where every sum and maximum has changed even in bfloat16. If the
layer takes another path through its code there, the second step is tried."""
REPLAY_LEAP = 2.0
"""And this far, if it holds values from elsewhere: near initialisation, a loss hardly follows its arguments."""
MOST_BRANCHES = 8
"""Code that tests its values more often is taken to iterate up to a tolerance. The derivative of such a loop converges
later than its value, so single entries of a replay are not the truth."""
MOST_PRIMITIVES, MOST_TESTS = 20_000, 64
"""A jaxpr that runs more primitives than this, or whose loops test values more often, is left to XLA like a hidden
kernel. Compiled, a solver is a thousand times faster, and under simulated rounding it might never end."""
REPLAY_MATCH = 2.0**-18
"""How well it must: exactly, but for sums that a GPU orders differently each time."""
REPLAY_SPACINGS = [2.0**-17, 2.0**-28, 2.0**-39]
"""The steps at which a replay's gradient is held against its own differences, until one is sharp."""
TREAD = 2.0**-12
"""A staircase with treads far finer than this, as a bisection makes, stands for a smooth function."""
SAME_FUNCTION = 1 / 8
"""A replay whose values are this near the layer's needs no further comparison of them."""

# Probes.

LOSS_SCALE, SMALL_SCALE = 2.0**16, 2.0**-24
"""The first scale of mixed-precision training, and a cotangent as small as a long mean sends."""
OVERFLOW_ROOM = 32
"""A scaled gradient stays this far below the largest number, so that only careless intermediate values overflow."""
MOST_SUBSETS = 4
"""Of more inputs or outputs than this, a sample is singled out, so that the cost stays bounded."""
SOLVER_SHARE = 2.0**-6
"""Compiled in two ways, a solver may stop at two steps. Results within this share of their peak show no fault."""
OTHER_VALUES = 0.75
"""A second call gets the arguments times this: other values, in most layers' domain."""

# Audits.

MOST_CALLS, MOST_CALLS_AT_A_PLACE = 256, 32
"""Distinct calls that are kept of one op: a few for each block of a deep model; and of one op in one module, so that an
argument which changes at each step cannot use them all."""
MOST_REPEATS = 8
"""The tests of a suite in which one distinct call is checked. Each may set a switch that no argument shows."""
LARGEST_SAVED, MOST_SAVED = 2**24, 2**26
"""Entries of one tensor, whose check takes about a hundred times its memory; and of the first calls of one op
that wait. The latest calls and the gradients take up to five times as much again."""

# Layers that draw their own noise.

FALSE_ALARM_RATE = 5e-7
"""For all the means of one check together."""
FEWEST_DRAWS, DRAW_WORK = 256, 2**24
"""At least this many draws; beyond that, no more than make this many values."""
PILOT_SHARE = 4
"""One draw in this many is spent on choosing the directions along which entries are pooled."""
