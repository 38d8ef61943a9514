"""The command line. Heavy imports wait inside the commands, so that `--help` is quick."""

import sys

import click

from nsys_diagnose.cli.batch import batch_command
from nsys_diagnose.cli.compare import compare_command
from nsys_diagnose.cli.diagnose import diagnose_command

COMMANDS: dict[str, click.Command] = {"compare": compare_command, "batch": batch_command}


def main() -> None:
    """Diagnosis is the command itself; a subcommand's name in first place selects that instead."""
    arguments = sys.argv[1:]
    if arguments and arguments[0] in COMMANDS:
        COMMANDS[arguments[0]].main(arguments[1:], prog_name=f"nsys-diagnose {arguments[0]}")
    diagnose_command.main(arguments, prog_name="nsys-diagnose")
