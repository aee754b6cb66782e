"""Sources of truth. They only measure: `numerics.decide` decides."""
