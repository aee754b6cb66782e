"""Sources of truth: finite differences of the layer itself, or a float64 reference, plain or from a formula."""
