"""From a command line to an exit status."""

import sys
from collections.abc import Sequence
from importlib import import_module

from treadle.cli._exits import Exit
from treadle.cli._parser import build_parser
from treadle.cli._terminal import discard, escape_logs, prepare_streams, say
from treadle.core._errors import ConfigError, RunBusy, TreadleError


def main(argv: Sequence[str] | None = None) -> int:
    prepare_streams()
    args = build_parser().parse_args(argv)
    try:
        escape_logs()
        status: int = import_module(f"treadle.cli._{args.command}").main(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        discard(sys.stdout)
        return Exit.CLOSED_PIPE
    except KeyboardInterrupt:
        say("treadle: cancelled.")
        return Exit.CANCELLED
    except (TreadleError, OSError) as error:
        say("treadle: " + " ".join(line.strip() for line in str(error).splitlines()))
        if isinstance(error, RunBusy):
            return Exit.BUSY
        return Exit.USAGE if isinstance(error, ConfigError) else Exit.FAILED
