"""A script that kills the session of a given id, once it reads a byte or its parent dies. It imports no rayllm."""

import os
import signal
import sys
from contextlib import suppress


def members(session: int) -> set[int]:
    found = set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            if os.getsid(pid) == session:
                found.add(pid)
    return found


def kill_session(session: int) -> None:
    killed: set[int] = set()
    while left := members(session) - killed:  # one may have forked meanwhile
        for pid in left:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed |= left


if __name__ == "__main__":
    sys.stdin.buffer.read(1)
    kill_session(int(sys.argv[1]))
