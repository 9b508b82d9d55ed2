"""Running the `tilecast` command in this process."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import pytest

from tilecast.cli import main


def command(line, *more):
    """Returns its status, its output and its errors."""
    with (
        mock.patch.object(sys, "argv", ["tilecast", *line.split(), *more]),
        redirect_stdout(io.StringIO()) as output,
        redirect_stderr(io.StringIO()) as errors,
        pytest.raises(SystemExit) as stop,
    ):
        main()
    status = stop.value.code
    return (1, output.getvalue(), status) if isinstance(status, str) else (status, output.getvalue(), errors.getvalue())
