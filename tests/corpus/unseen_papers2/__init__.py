"""Twenty more formulas from papers, each with true and false claims and with a version in plain PyTorch."""
