"""What generated functions call. A generated module gets a copy of the parts that it uses, and so stands alone."""
