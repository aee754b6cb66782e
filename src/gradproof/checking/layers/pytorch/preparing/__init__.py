"""From what the user passed to a call and its reference."""
