"""Timings of the kit beside its peers."""
