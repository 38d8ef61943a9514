"""Choose the command, and run it."""

import sys

import click

from nsys_diagnose.cli.batch import batch_command
from nsys_diagnose.cli.common import EXIT_UNUSABLE, abandon, complain
from nsys_diagnose.cli.compare import compare_command
from nsys_diagnose.cli.diagnose import diagnose_command

COMMANDS: dict[str, click.Command] = {"compare": compare_command, "batch": batch_command}


def run() -> None:
    """Diagnosis is the command itself; a subcommand's name in first place selects that instead."""
    arguments, command, name = sys.argv[1:], diagnose_command, "nsys-diagnose"
    if arguments and arguments[0] in COMMANDS:
        command, name = COMMANDS[arguments[0]], f"{name} {arguments.pop(0)}"
    try:
        command.main(arguments, prog_name=name, obj=[diagnose_command, *COMMANDS.values()])
    except OSError as error:  # click could not print the help, the version or a mistake in the usage
        abandon(sys.stdout)
        complain(f"Error: cannot print: {error.strerror}")
        sys.exit(EXIT_UNUSABLE)
