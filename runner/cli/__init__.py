"""The `lockstep` command. Heavy modules are imported by the subcommand that needs them."""
