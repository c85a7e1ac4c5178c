"""`lorafit doctor`."""

import shutil
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from lorafit import __version__
from lorafit.cli.console import console, printable
from lorafit.doctor.checks import CheckResult, checks_for
from lorafit.doctor.runner import LOG_FILE, check_sync, run_on_ranks
from lorafit.errors import InputError
from lorafit.kernels.choice import AMPERE
from lorafit.plan.gpus import Gpu, find_gpus

CHECK = "Also test the kernels, training at each layout, and a sync to vLLM."
KERNEL_NAME_WIDTH = 36  # the kernels' names come with their results


def doctor(
    check: Annotated[bool, typer.Option("--check", help=CHECK)] = False,
    nproc: Annotated[int | None, typer.Option(min=1, help="Ranks for --check; by default one for each GPU.")] = None,
) -> None:
    """Report devices, versions and extras, and what to install. Exits 1 if something would stop a run."""
    if nproc and not check:
        raise InputError("--nproc has no effect without --check. Add that, or remove it.")
    if nproc and nproc > len(find_gpus()) > 0:
        raise InputError(f"--nproc: {nproc} ranks need a GPU each, and this machine shows {len(find_gpus())}.")
    faults = _show_environment()
    has_failed = check and not _show_checks(nproc or len(find_gpus()) or 1, find_gpus())
    if faults:
        console.print(f"\nTo mend: {', '.join(faults)}.")
    if faults or has_failed:
        raise typer.Exit(1)
    console.print("\nReady to train.")


def _show_environment() -> list[str]:
    """Returns what is at fault."""
    from lorafit.doctor.environment import examine

    sections = examine()
    console.print(f"lorafit {__version__}")
    for title, findings in sections.items():
        console.print(f"\n{title}", style="bold")
        for finding in findings:
            console.print(printable(f"  {finding.subject:17} {finding.found}"), style="red" if finding.is_fault else "")
            if finding.advice:
                console.print(printable(f"  {'':17} {finding.advice}"))
    return [finding.subject for findings in sections.values() for finding in findings if finding.is_fault]


def _show_checks(ranks: int, gpus: list[Gpu]) -> bool:
    """Returns whether all passed."""
    has_bf16 = all((gpu.capability or 0) >= AMPERE for gpu in gpus[:ranks])
    checks = list(checks_for(ranks, gpu_dtype=("bfloat16" if has_bf16 else "float32") if gpus else None))
    where = f"{ranks} {'GPU' if gpus else 'CPU rank'}{'s' * (ranks > 1)}"
    console.print(f"\nChecks on {where}: relative error (limit)", style="bold")
    folder, results = Path(tempfile.mkdtemp(prefix="lorafit-check-")), []
    width = max(KERNEL_NAME_WIDTH, *(len(check.name) for check in checks))

    def show(row: CheckResult) -> None:
        results.append(row.result)
        line = f"  {row.check:{width}}  {row.result:7}  {row.detail}".rstrip()
        console.print(printable(line), style="red" if row.result == "FAILED" else "")

    try:
        with console.status("Training tiny models"), closing(run_on_ranks(checks, ranks, folder)) as rows:
            for row in rows:
                show(row)
        with console.status("Syncing to vLLM"):
            show(check_sync(ranks if gpus else 1, folder))  # on a CPU, a vLLM for each rank would take minutes
    finally:
        if "FAILED" not in results:
            shutil.rmtree(folder)
    if failed := results.count("FAILED"):
        log_file = folder / LOG_FILE
        console.print(printable(f"\n{failed} of {len(results)} checks failed. What they printed is in {log_file}"))
    return not failed
