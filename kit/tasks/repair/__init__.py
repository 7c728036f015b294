"""Code repair: an agent mends a small broken Python project with four tools."""
