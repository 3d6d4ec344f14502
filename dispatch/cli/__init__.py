"""The `dispatch` command: its arguments, and how errors end it."""

import argparse
import os
import sys
from collections.abc import Sequence

import dispatch
from dispatch.cli import commands
from dispatch.selection import registry

_PROBLEM = "a problem in its text form, such as 'softmax x=f32:128x1000 post=log'"
_MODEL = "write the model here, and do not install it"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("dispatch", description=dispatch.__doc__)
    parser.add_argument("--version", action="version", version=f"dispatch {dispatch.__version__}")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str) -> argparse.ArgumentParser:
        function = getattr(commands, name)
        own = choices.add_parser(name, help=function.__doc__, description=function.__doc__)
        own.add_argument("--json", action="store_true", help="print JSON, not a table")
        own.set_defaults(run=function)
        return own

    command("devices")
    command("explain").add_argument("problem", nargs="+", metavar="PROBLEM", help=_PROBLEM)
    command("bench").add_argument(
        "problems", nargs="*", metavar="PROBLEM", help=f"{_PROBLEM}; default: a tour of real layers"
    )
    fit = command("fit")
    fit.add_argument("logs", nargs="+", metavar="LOG")
    fit.add_argument("-o", "--output", metavar="MODEL", help=_MODEL)
    calibrate = command("calibrate")
    calibrate.add_argument("-o", "--output", metavar="MODEL", help=_MODEL)
    calibrate.add_argument(
        "--budget", type=float, metavar="SECONDS", help="stop measuring after this long, compiling included"
    )
    calibrate.add_argument("--ops", nargs="+", default=(), metavar="OP", help="measure only these ops")
    calibrate.add_argument("--log", help="append the timings to this perf log")
    replay = command("replay")
    replay.add_argument("log", metavar="LOG", help="a perf log, or the output of a program under ONEDNN_VERBOSE=1")
    replay.add_argument("-o", "--output", required=True, metavar="LOG", help="the perf log to append the timings to")
    report = command("report")
    report.add_argument("logs", nargs="+", metavar="LOG")
    report.add_argument("--plots", metavar="FOLDER", help="also draw plots into this folder")
    report.add_argument("--top", type=int, default=20, metavar="N", help="the rows of the table (default: 20)")
    command("warm").add_argument("log", nargs="?", metavar="LOG", help="default: the problems of bench")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        registry.load_plugins()
        status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, TypeError, OSError, ImportError, MemoryError, RuntimeError) as error:
        print(f"dispatch: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
