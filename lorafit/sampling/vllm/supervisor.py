"""Runs a command, and ends it with all its children once standard input closes: when its owner exits, or is killed.

Start this as a script that leads a new process group.
"""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

GRACE_SECONDS = 5


def main(command: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)
    for warning in (signal.SIGUSR1, signal.SIGUSR2):  # of a time limit; the child ignores them too, so the step can end
        signal.signal(warning, signal.SIG_IGN)
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    while child.poll() is None and not select.select([sys.stdin], [], [], 0.2)[0]:
        pass
    os.killpg(0, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        print(f"Exit status {child.wait(GRACE_SECONDS)}", flush=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1:])
