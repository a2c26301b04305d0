"""What the subcommands do. `cli` only reads their arguments."""
