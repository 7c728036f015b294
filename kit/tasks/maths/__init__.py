"""Maths with Python: the model calls Python in the middle of its reply, reads the output and goes on."""
