"""A layer that spans processes, as an ordinary one on whole tensors. Only the driver judges."""
