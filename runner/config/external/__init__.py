"""What accelerate's flags and a DeepSpeed JSON ask for, in the config's terms."""
