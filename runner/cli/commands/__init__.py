"""What the subcommands do. Their arguments are declared in `runner.cli.starting` and `runner.cli.inspecting`."""
