"""A process that outlives a killed launcher just long enough to end its ranks.

It runs as a bare script. Each line of input is a rank's pid, or minus the pid of one that has ended.
"""

import contextlib
import os
import signal
import sys


def main() -> None:
    ranks: set[int] = set()
    for pid in map(int, sys.stdin):
        ranks.add(pid) if pid > 0 else ranks.discard(-pid)
    for pid in ranks:
        for kill in (os.killpg, os.kill):  # a rank that has only just started has no group yet
            with contextlib.suppress(OSError):
                kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    main()
