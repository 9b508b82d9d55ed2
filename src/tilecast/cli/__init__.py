"""The `tilecast` command."""

import signal
import sys
import threading

from tilecast.cli.checking import check
from tilecast.cli.commands import app
from tilecast.cli.generating import generate
from tilecast.cli.reports import printable
from tilecast.errors import TilecastError

app.command()(check)
app.command()(generate)


def _repeat_interrupt(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops a Ctrl-C that lands in a weak reference's callback, and a compile runs many of those."""
    if lost.exc_type is KeyboardInterrupt:
        threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()  # Sent from here, it would be dropped too.
    else:
        sys.__unraisablehook__(lost)


def main() -> None:
    sys.unraisablehook = _repeat_interrupt
    try:
        app(prog_name="tilecast")
    except TilecastError as error:
        sys.exit("error: " + "\n".join(map(printable, str(error).split("\n"))))
