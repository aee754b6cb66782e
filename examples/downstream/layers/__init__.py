"""The hand-written layers that checks/ gates."""
