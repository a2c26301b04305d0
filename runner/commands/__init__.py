"""What the subcommands other than `run` and `submit` do."""
