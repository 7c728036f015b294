"""Plots and summaries of a run, and its model card."""
