"""This package is the `streampack` command. A subcommand is imported only when run, so that --help is quick."""

import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from streampack.cli.arguments import make_parser
from streampack.cli.terminal import printable
from streampack.errors import StreampackError


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"streampack: {printable(record.getMessage())}"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    handler = logging.StreamHandler()
    handler.setFormatter(_Plain())
    logging.getLogger("streampack").addHandler(handler)
    try:
        return int(import_module(f"streampack.cli.{arguments.command}").run(arguments) or 0)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (StreampackError, OSError) as error:
        print(f"streampack: error: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        logging.getLogger("streampack").removeHandler(handler)
