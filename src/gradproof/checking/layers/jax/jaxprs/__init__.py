"""Jaxprs: what can be read from one, and running one as torch operators for the recorder to see."""
