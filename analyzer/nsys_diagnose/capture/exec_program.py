"""Run as a script by the profiler: become the program, with the user's own output streams.

nsys would put pipes in their place, mix its messages in, and keep a copy in its report.

exec_program.py STDOUT_FD STDERR_FD PID_FILE PROGRAM ARGS...
"""

import os
import signal
import sys


def main() -> None:
    out, err, pid_file, *command = sys.argv[1:]
    for given, standard in ((int(out), 1), (int(err), 2)):
        os.dup2(given, standard)
        os.close(given)
    for number in (
        signal.SIGINT,
        signal.SIGPIPE,
        signal.SIGXFSZ,
    ):  # Python ignores the last two, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    if os.getpgrp() != os.getpid():
        os.setsid()
    with open(f"{pid_file}.new", "w", encoding="ascii") as file:  # noqa: PTH123 - pathlib is slow to import
        file.write(str(os.getpid()))
    os.replace(f"{pid_file}.new", pid_file)  # noqa: PTH105
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
