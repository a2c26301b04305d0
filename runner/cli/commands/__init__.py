"""What the subcommands do. Their arguments are declared in `config_commands.py` and `folder_commands.py`."""
