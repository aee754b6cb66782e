"""`audit`: check each hand-written backward pass that some code calls."""
