"""The terminal. What users and models wrote stays text in it: no markup or escape code takes effect."""

import errno
import logging
import os
import re
from collections.abc import Iterable

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments

from lorafit.noise import hide_library_noise

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Terminal(Console):
    def __init__(self, stderr: bool = False) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=stderr)

    def _write_buffer(self) -> None:
        """Treat EIO from a closed terminal as a broken pipe. Rich has no public hook for it."""
        try:
            super()._write_buffer()
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        """Keep running: Ctrl-C on `lorafit sft | tee log` ends tee at once, before the checkpoint is saved."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


console = Terminal()
stderr = Terminal(stderr=True)


def printable(text: str) -> str:
    """Spell out control characters, other than line feed and tab."""
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def show_as_written(text: str) -> None:
    """Keep the tabs, which Rich would turn into spaces, and add no line end."""
    console.print(Segments([Segment(printable(text))]), end="")


def show_table(heading: list[str], rows: Iterable[list[str]]) -> None:
    """These are plain lines, because Rich's tables would cut or fold the names, which are for copying."""
    lines = [[printable(cell).replace("\n", "\\n") for cell in row] for row in (heading, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        console.print("  ".join(cells).rstrip(), style="bold" if line is lines[0] else None)


def show_warning(text: str) -> None:
    # A progress bar stays whole only if what is printed goes through its own console.
    terminal = console if console.is_terminal and stderr.is_terminal else stderr
    terminal.print(f"warning: {printable(text)}", style="yellow")


def show_error(text: str) -> None:
    stderr.print(f"error: {printable(text)}", style="red")


class ToTerminal(logging.Handler):
    def __init__(self, notices: Terminal) -> None:
        super().__init__()
        self.notices = notices

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            show_warning(record.getMessage())
        else:
            self.notices.print(printable(record.getMessage()))


def show_log_records(notices: Terminal = console) -> None:
    """Any layer tells the user something by logging it. A command whose stdout is its result passes `stderr`."""
    logger = logging.getLogger("lorafit")
    logger.setLevel(logging.INFO)
    logger.handlers = [ToTerminal(notices)]
    hide_library_noise()
