"""A call as mathematics: its sizes as symbols, the paths that they send it along, and its forward pass as a formula."""
