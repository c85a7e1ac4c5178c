"""A run as it goes: a progress bar on a terminal, plain lines elsewhere."""

import shlex
import time
from datetime import timedelta
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from lorafit.cli.console import console, printable
from lorafit.config.schema import Config
from lorafit.runs.events import Event, Finished, Started, Stepped, Stopped
from lorafit.runs.score import SCORES
from lorafit.runs.serve import serve_command, why_only_merged

SHOWN = {
    "loss": "loss {:z.4f}",
    "reward": "reward {:.3f}",
    "teacher_kl": "teacher_kl {:.4f}",
    "accuracy": "accuracy {:.2f}",
    "tokens_per_s": "{:,.0f} tokens/s",
}


class Display:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.stopped = False
        self._steps = 0
        self._first: tuple[int, float] | None = None  # the first step includes warming up, so timing starts after it
        self._bar: Progress | None = None

    def show(self, event: Event) -> None:
        match event:
            case Started(step, steps):
                self._start(step, steps)
            case Stepped(metrics):
                self._step(metrics)
            case Stopped(checkpoint):
                self.close()
                self.stopped = True
                console.print(printable(f"Stopped, and saved {checkpoint}. The same command with --resume continues."))
                if (run := checkpoint.parent.parent) == Path(self.config.output_dir):  # not in a sweep
                    console.print(printable(f"So does: {shlex.join(['lorafit', self.config.task, str(run)])} --resume"))
            case Finished():
                self.close()
                console.print(printable(closing_message(self.config, event)))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _start(self, step: int, steps: int) -> None:
        self._steps = steps
        if console.is_interactive:
            columns = TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}")
            self._bar = Progress(*columns, console=console)
            self._bar.add_task("", total=steps, completed=step)
            self._bar.start()

    def _step(self, metrics: dict[str, float]) -> None:
        step = int(metrics["step"])
        parts = [form.format(metrics[name]) for name, form in SHOWN.items() if name in metrics]
        self._first = self._first or (step, time.monotonic())
        if self._first[0] < step < self._steps:
            pace = (time.monotonic() - self._first[1]) / (step - self._first[0])
            parts.append(f"{timedelta(seconds=round(pace * (self._steps - step)))} left")
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=step, description="  ".join(parts))
        else:
            console.print("  ".join([f"step {step}/{self._steps}", *parts]))
        for name in (score.name for score in SCORES):
            if name in metrics:
                console.print(f"{name} {metrics[name]:.4f} at step {step}")


def closing_message(config: Config, finished: Finished) -> str:
    adapter, model = finished.adapter, config.model
    if reason := why_only_merged(finished.dora, finished.rank):
        merged = str(adapter.with_name("merged"))
        how = f"{reason}, so merge it and serve the result:"
        commands = [["lorafit", "export-adapter", str(adapter.parent), "--merge", "--output", merged]]
        commands.append(["vllm", "serve", merged])
    else:
        name = adapter.parent.name
        how = f"To serve it as the model `{name}`:"
        commands = []
        if not finished.for_vllm:
            how = f"vLLM reads this model's experts in another layout than PEFT does. {how}"
            adapter = adapter.with_name("adapter-vllm")
            commands = [["lorafit", "export-adapter", str(adapter.parent), "--for", "vllm", "--output", str(adapter)]]
        commands.append(serve_command(model, name, adapter, finished.rank, finished.adapter))
    talk = ["To talk to it:", _typed(["lorafit", "chat", str(finished.adapter.parent)])]
    lines = [f"The adapter is in {finished.adapter}", *_about_the_scores(finished), *talk, how, *map(_typed, commands)]
    return "\n".join(lines)


def _about_the_scores(finished: Finished) -> list[str]:
    result, best = finished.result, finished.best
    lines = [result.verdict] if result.verdict else []
    if not best:
        return lines
    named = f"The best checkpoint is {best.checkpoint}, with {best.metric} {best.value:.4f}."
    if best.step == result.step:
        earlier = f", not the last, {result.last_step}" * (result.step != result.last_step)
        return [*lines, f"{named} The adapter holds that step{earlier}."]
    run = finished.adapter.parent
    command = ["lorafit", "export-adapter", str(run), "--best", "--output", str(run / "adapter-best")]
    return [
        *lines,
        f"{named} The adapter holds the last step, within noise of it. To export the best:",
        _typed(command),
    ]


def _typed(command: list[str]) -> str:
    return f"  {shlex.join(command)}"
