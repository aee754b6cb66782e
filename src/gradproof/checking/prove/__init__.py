"""`prove` and `trace`: a layer's code as index notation."""
