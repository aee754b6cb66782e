"""An algebra for index notation that holds for all sizes: a normal form, and a procedure that shows one to be zero."""
