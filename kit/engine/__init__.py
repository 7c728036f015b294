"""The model: planning its memory, loading it, sampling from it and differentiating it."""
