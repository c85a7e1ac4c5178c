"""The `lorafit` command. Exit status: 0 done, 2 the config or data is wrong, 1 the run failed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from lorafit import __version__
from lorafit.api.sweep import Method
from lorafit.cli.benchmark import benchmark
from lorafit.cli.chat import chat
from lorafit.cli.console import console, show_error, show_log_records
from lorafit.cli.doctor import doctor
from lorafit.cli.evaluate import evaluate
from lorafit.cli.inspect_data import inspect_data
from lorafit.cli.recipes import import_config, recipes, validate_config
from lorafit.cli.server import server
from lorafit.cli.train import training_command
from lorafit.cli.trained import export_adapter, report
from lorafit.engine.launch.signals import Interrupted
from lorafit.errors import InputError, RunError
from lorafit.processes import collect_rarely


@contextmanager
def _exit_statuses() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        for problem in error.problems:
            show_error(problem)
        raise typer.Exit(2) from None
    except RunError as error:
        show_error(str(error))
        raise typer.Exit(1) from None
    except Interrupted as interrupted:
        raise typer.Exit(interrupted.exit_status) from None


class Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        with _exit_statuses():
            return super().invoke(ctx)


PLAIN: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}
app = typer.Typer(cls=Commands, no_args_is_help=True, **PLAIN)


def main(method: Method, task: str) -> None:
    """Run a training loop of your own as a script, with the command line of `lorafit TASK`.

    The task decides how rows are read, which sections the recipe has, and which score ranks the checkpoints.
    """
    _set_up()
    script = typer.Typer(**PLAIN)
    script.command()(_exit_statuses()(training_command(task, method)))
    script()


def _show_version(wanted: bool) -> None:
    if wanted:
        console.print(f"lorafit {__version__}")
        raise typer.Exit


@app.callback()
def _set_up(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Train LoRA adapters by SFT, DPO, KTO, GRPO and distillation."""
    show_log_records()
    collect_rarely()


app.command("sft", help="Train an adapter on examples.")(training_command("sft"))
app.command("dpo", help="Train an adapter on pairs of preferences.")(training_command("dpo"))
app.command("kto", help="Train an adapter on thumbs up and down.")(training_command("kto"))
app.command("grpo", help="Train an adapter on rewards.")(training_command("grpo"))
app.command("distill", help="Train an adapter to write as a teacher does.")(training_command("distill"))
app.command("validate-config")(validate_config)
app.command("export-adapter")(export_adapter)
app.command("inspect-data")(inspect_data)
app.command("import-config")(import_config)
app.command("report")(report)
app.command("chat")(chat)
app.command("eval")(evaluate)
app.command("server")(server)
app.command("recipes")(recipes)
app.command("doctor")(doctor)
app.command("benchmark")(benchmark)
