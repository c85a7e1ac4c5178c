"""`lorafit report`."""

from pathlib import Path
from typing import Annotated

import typer

from lorafit.cli.console import console, printable
from lorafit.errors import InputError
from lorafit.runs.ownership import is_report
from lorafit.runs.sweep import runs_in


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Folders of runs, or of sweeps.")],
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="[default: report.html in the run's folder; for several runs, in this one]"),
    ] = None,
) -> None:
    """Write one self-contained HTML page: curves, time by phase, config differences, and rollouts."""
    from lorafit.runs.report.page import report_page

    if output is None:
        output = (runs[0] if len(runs) == 1 else Path()) / "report.html"
        if output.exists() and not is_report(output):
            raise InputError(f"{output} exists and is not a lorafit report; name the page with --output")
    if output.exists() and output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output: {output} exists and is not a page; name an .html file")
    try:
        page = report_page([run for path in runs for run in runs_in(path)])
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"{error.filename or output}: {error.strerror}") from None
    console.print(printable(f"Wrote {output}"))
