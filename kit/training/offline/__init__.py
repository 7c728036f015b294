"""Training from logged episodes, and exporting a run's episodes as such a log."""
