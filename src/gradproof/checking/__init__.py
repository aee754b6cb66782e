"""Judging the gradient of a layer. The only importer of torch."""
