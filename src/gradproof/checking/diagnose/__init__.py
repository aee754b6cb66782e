"""Diagnosis: the likely cause of a failure. A cause is named only if it explains the error down to rounding."""
