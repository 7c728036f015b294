"""Sampling through vLLM, in place of the kit's own sampler."""
