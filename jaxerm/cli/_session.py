"""What surrounds every command: its processes, its precision, and what reaches the screen."""

import argparse
import contextlib
import importlib
import io
import sys
from typing import Any

import jax

from jaxerm._runtime.machine import machine_of
from jaxerm.cli import _hosts
from jaxerm.cli._cache import compilation_cache


def execute(args: argparse.Namespace) -> int:
    """Run the command, turning an error that the user can mend into one line and status 1."""
    screen = sys.stderr
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(_restore_settings, dict(jax.config.values))
            _hosts.join(args)
            _arrange_output(stack)
            stack.enter_context(compilation_cache(not args.no_cache))
            args.dtype = args.dtype or ("float64" if machine_of().float64 else "float32")
            stack.enter_context(jax.enable_x64(args.dtype == "float64"))
            importlib.import_module(f"jaxerm.cli._{args.command}").run(args)
        except BrokenPipeError:
            raise
        except Exception as error:
            prefix = f"jaxerm {args.command}: error:"
            if _hosts.is_out_of_memory(error):  # Any process says so, since the first may not know.
                print(prefix, _out_of_memory(error, args.memory), file=screen)
            elif isinstance(error, _hosts.USER_ERRORS):
                print(prefix, _hosts.describe(error), file=sys.stderr)
            else:
                raise
            return 1
    return 0


def _restore_settings(before: dict[str, Any]) -> None:
    now = jax.config.values
    for name, value in before.items():
        if now[name] != value:
            jax.config.update(name, value)


def _out_of_memory(error: Exception, budget: float | None) -> str:
    cause = str(error).splitlines()[0].rstrip(".")
    remedy = f"a --memory below {budget:g}" if budget else "a smaller budget with --memory BYTES"
    return f"The device ran out of memory ({cause}). Set {remedy}, or use less data."


def _arrange_output(stack: contextlib.ExitStack) -> None:
    if jax.process_index() != 0:
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
    if isinstance(sys.stdout, io.TextIOWrapper):  # A log shows lines as they come, in any locale.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
