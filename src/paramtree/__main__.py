"""`python -m paramtree`."""

import sys

from paramtree._inspect.command import main

if __name__ == "__main__":
    sys.exit(main())
