"""`python -m amptutor` is the `amptutor` command."""

import sys

from amptutor.cli import main

if __name__ == "__main__":
    sys.exit(main())
