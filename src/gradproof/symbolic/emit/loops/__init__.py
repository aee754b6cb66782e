"""A recurrence as a loop over its one index, with array operations over the others."""
