"""The `anybatch` command of an installed package: hands over to the program inside it."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores SIGPIPE, and a program that inherited that would outlive `anybatch run ... | head`.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin" / "anybatch", sys.argv)


if __name__ == "__main__":
    main()
