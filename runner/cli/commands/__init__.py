"""What the subcommands do. The modules one level up only read their arguments."""
