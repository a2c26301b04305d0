"""The `lockstep` command.

`main` lists the subcommands. `config_commands` and `folder_commands` declare their arguments, and `commands/` does
their work, with the help of `launcher/`, `report/` and `compare/`. A subcommand imports what it needs when it is
called, so that `--help` and `status` do not wait for torch.
"""
