"""From the measurements of a truth to a reading for each gradient, forward value and tangent."""
