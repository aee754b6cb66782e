"""Running a call on tensors that have symbolic sizes and no values, to read it as mathematics."""
