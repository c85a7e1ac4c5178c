"""Running lorafit as a user does, and a tiny project to run it on."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from safetensors.numpy import load_file
from typer.testing import CliRunner

from lorafit.cli.main import app
from tests import preloaded

RECIPE = """\
model: {path: model, dtype: float32}
data: {train: train.jsonl, max_length: 64}
lora: {rank: 4, alpha: 8}
optimizer: {lr: 3e-3, eps: 1e-5}
train: {epochs: 1, batch_size: 4, compile: false}
"""
ROWS = 12  # an epoch is three steps
PATIENCE = 240


def write_sums(path, count, seed):
    rng = random.Random(seed)
    pairs = [(rng.randrange(10 ** rng.randint(1, 6)), rng.randrange(100)) for _ in range(count)]
    path.write_text("".join(json.dumps({"prompt": f"{a}+{b}", "completion": str(a + b)}) + "\n" for a, b in pairs))


def make_project(folder, model):
    """A recipe beside its model and data. Returns the recipe."""
    from tests.tokenizer import save_tiny_tokenizer

    save_tiny_tokenizer(shutil.copytree(model, folder / "model"))
    write_sums(folder / "train.jsonl", ROWS, seed=0)
    write_sums(folder / "eval.jsonl", 5, seed=1)
    (folder / "sums.yaml").write_text(RECIPE)
    return folder / "sums.yaml"


def invoke(*words):
    """A command in this process. An error that would show as a traceback fails the test."""
    return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)


def train_here(world, recipe, output, *overrides, resume=False, **hooks):
    """The recipe's task in this process, which saves starting one."""
    from tests.engines import train_on

    return train_on(world, recipe, output, *overrides, resume=resume, **hooks)


def read_metrics(run):
    path = Path(run, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def curve(run):
    """All that must not depend on how a run was interrupted or laid out."""
    return [line[name] for line in read_metrics(run) for name in ("step", "loss", "grad_norm", "lr", "tokens")]


def adapter_of(run):
    return load_file(Path(run, "adapter", "adapter_model.safetensors"))


def checkpoints_of(run):
    return sorted(path.name for path in Path(run, "checkpoints").glob("step-*"))


class Launched:
    """A command in the background, with its own process group, as a shell would start it."""

    def __init__(self, *words, command=None, **options):
        """`command` is `lorafit` unless given, and `options` are those of Popen."""
        self.words, self._output = list(map(str, words)), tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        variables = options.get("env", os.environ)
        if not command and options.keys() <= {"env", "cwd"} and preloaded.suits(variables):
            server = preloaded.server()
            self.process = server.start("lorafit", self.words, variables, self._output, folder=options.get("cwd"))
        else:
            usual = {"stdin": subprocess.DEVNULL, "stdout": self._output, "stderr": self._output}
            # Under `nohup` or `&`, the tests themselves ignore SIGHUP or SIGINT.
            command = ["env", "--default-signal", *(command or (sys.executable, "-m", "lorafit")), *self.words]
            self.process = psutil.Popen(command, start_new_session=True, **usual | options)
        self.descendants = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [self.process, *self.descendants]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self._output.close()

    @property
    def output(self):
        return Path(self._output.name).read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.process.poll() is None or condition(), self.output
            assert time.monotonic() < deadline, self.output
            self.note_descendants()
            time.sleep(0.1)
        self.note_descendants()

    def note_descendants(self):
        with suppress(psutil.NoSuchProcess):
            self.descendants |= set(self.process.children(recursive=True))

    def rank(self, number):
        return next(each for each in self.descendants if each.is_running() and each.name() == f"lorafit:rank{number}")

    def finish(self, status=0):
        """Wait for this exit status, and for every process that the command started to be gone."""
        self.wait_until(lambda: self.process.poll() is not None)
        assert self.process.returncode == status, self.output
        wait_until_gone(self.descendants)
        return self.output


def wait_until_gone(processes):
    deadline = time.monotonic() + 60  # less than any process that a test leaves to be killed would live by itself
    while survivors := list(filter(_is_alive, processes)):
        assert time.monotonic() < deadline, survivors
        time.sleep(0.05)


def _is_alive(process):
    """A killed process shows as a zombie while its other threads still hold its sockets and locks."""
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False


def run_to_end(*words, status=0, **options):
    with Launched(*words, **options) as launched:
        return launched.finish(status)
