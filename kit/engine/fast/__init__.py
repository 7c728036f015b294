"""The fast path: one forward pass over a tree of shared prefixes, for both sampling and the update."""
