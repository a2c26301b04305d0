"""The basics that every other folder uses: the run folder, its lock, stop requests, errors, seeds and the console."""
