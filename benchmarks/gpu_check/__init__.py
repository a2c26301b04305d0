"""One command that tests and measures Lockstep on this machine's GPUs. With none, it rehearses on the CPU."""
