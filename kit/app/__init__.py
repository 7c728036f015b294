"""The ways in: `train`, `Run`, the command line and the notebooks' widgets."""
