"""A JAX function as a layer. `entry` tells whether a call is of one; nothing else here is imported until it is."""
