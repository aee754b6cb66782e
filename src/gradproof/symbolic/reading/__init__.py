"""Code as index notation: from the operators that a layer ran to a formula, and to a proof of its backward pass."""
