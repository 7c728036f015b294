"""Data parallel with one controller. The main process runs the task and TRL's loop; workers lend it their GPUs."""
