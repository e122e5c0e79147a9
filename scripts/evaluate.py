"""`tsm evaluate` as a script, for launchers and debuggers that want a file."""

import sys

from tsm.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
