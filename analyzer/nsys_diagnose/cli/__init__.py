"""The command line. Nothing is imported before Ctrl-C is provided for, and heavy imports wait inside the commands."""

from nsys_diagnose.cli import interrupts


def main() -> None:
    interrupts.exit_at_once()
    from nsys_diagnose.cli.commands import run

    run()
