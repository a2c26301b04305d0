"""Where the work is done: the processes, and one backend for each strategy."""
