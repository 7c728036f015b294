"""What the kit shows in a notebook, and the notebooks' own files."""
