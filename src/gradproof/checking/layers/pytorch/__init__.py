"""The adapter for PyTorch: calling a layer safely, recording its operators, and running them in float64."""
