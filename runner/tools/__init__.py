"""What uses a run or a config and is not training: one module or folder for each command."""
