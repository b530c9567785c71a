"""The `dualvnn` command. Exit status: 0 for success, 1 when a check, replay or threshold fails, 2 for bad input."""

import logging
import signal
import sys
from typing import override

from dualvnn.cli.commands import app
from dualvnn.errors import InputError, UnsoundError
from dualvnn.formatting import configure_standard_streams


class _StderrLogHandler(logging.Handler):
    """A log handler that prints each message to the current `sys.stderr`."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # sys.stderr is looked up each time, because a progress bar redirects it to print above itself.
        print(prefix + record.getMessage(), file=sys.stderr)


def main() -> None:
    """Configure logging and signals, run the command in `sys.argv`, and convert InputError to an exit status."""
    configure_standard_streams()
    logger = logging.getLogger("dualvnn")
    logger.handlers, logger.propagate = [_StderrLogHandler()], False
    logger.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # raises KeyboardInterrupt, so cleanup handlers run
    try:
        app(prog_name="dualvnn")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, UnsoundError) else 2)
