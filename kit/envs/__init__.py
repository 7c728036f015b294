"""Tasks and their rollouts, here or on a server."""
