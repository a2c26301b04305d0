"""What the subcommands do. Their arguments are declared in `runner.cli.config_commands` and `runner.cli.folder_commands`."""
