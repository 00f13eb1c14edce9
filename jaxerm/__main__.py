"""Makes `python -m jaxerm` the same as the `jaxerm` command."""

import sys

from jaxerm.cli import _as_process

if __name__ == "__main__":
    sys.exit(_as_process())
