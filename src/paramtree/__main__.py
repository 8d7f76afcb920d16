"""`python -m paramtree`."""

import sys

from paramtree._view.command import main

if __name__ == "__main__":
    sys.exit(main())
