"""The command line. Each module adds the parsers of its commands.

Every import of torch or NumPy in this package is lazy, so that `--help` returns at once.
"""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from fastowl import __version__
from fastowl.cli import bench, demo, edit, embed, export, info, learn, predict, review

_COMMAND_MODULES = (learn, predict, review, edit, embed, export, info, demo, bench)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command.

    Args:
        argv: The arguments after the program name. Defaults to `sys.argv[1:]`.

    Returns:
        The exit code; see docs/cli.md. An exception that indicates a bug, such as `TypeError`,
        propagates with its traceback.

    Raises:
        SystemExit: With code 2 if the arguments cannot be parsed, and 0 after `--help`.
    """
    try:
        arguments = create_parser().parse_args(argv)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _print_error(f"warning: {message}")
            arguments.run_command(arguments)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        return 141
    except (OSError, ValueError, FloatingPointError) as error:
        _print_error("\n".join([str(error), *getattr(error, "__notes__", ())]))
        return 1
    except KeyboardInterrupt:
        _print_error("interrupted")
        return 130
    return 0


def create_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands. Its result's `run_command` takes that result."""
    parser = argparse.ArgumentParser(prog="fastowl", description="Open-world image classification.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for module in _COMMAND_MODULES:
        module.add_parsers(subparsers)
    return parser


def _print_error(message: str) -> None:
    print(f"fastowl: {message}", file=sys.stderr)
