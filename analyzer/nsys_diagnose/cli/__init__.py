"""The command line. Heavy imports wait inside the commands, so that `--help` is quick."""

import sys

import click

from nsys_diagnose.cli.batch import batch_command
from nsys_diagnose.cli.compare import compare_command
from nsys_diagnose.cli.diagnose import diagnose_command

COMMANDS: dict[str, click.Command] = {"compare": compare_command, "batch": batch_command}


def main() -> None:
    """Diagnosis is the command itself; a subcommand's name in first place selects that instead."""
    arguments, command, name = sys.argv[1:], diagnose_command, "nsys-diagnose"
    if arguments and arguments[0] in COMMANDS:
        command, name = COMMANDS[arguments[0]], f"{name} {arguments.pop(0)}"
    command.main(arguments, prog_name=name, obj=[diagnose_command, *COMMANDS.values()])
