"""The `jaxerm` command. JAX loads only after the arguments are parsed, so help comes at once."""

import gc
import os
import sys
from collections.abc import Sequence

from jaxerm.cli._parser import build_parser

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0, 1 for an error, or 130 if interrupted."""
    args = build_parser().parse_args(arguments)
    thresholds = gc.get_threshold()
    # Importing and tracing make millions of objects that stay alive, so most collections find none.
    gc.set_threshold(100_000, 50, 100)
    try:
        from jaxerm.cli._warnings import as_lines

        with as_lines():
            from jaxerm.cli._session import execute

            return execute(args)
    except KeyboardInterrupt:
        resume = " Run the same command again to resume." if args.command == "study" else ""
        print(f"\nInterrupted.{resume}", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader left, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    finally:
        gc.set_threshold(*thresholds)


def _as_process() -> int:
    """Run `main` in a process that then ends, and so need not search its objects for garbage."""
    status = main()
    gc.freeze()
    return status
