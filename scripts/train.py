"""`tsm train` as a script, for launchers and debuggers that want a file."""

import sys

from tsm.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
