"""`python -m runner` is the `lockstep` command."""

from runner.cli.main import main

main()
