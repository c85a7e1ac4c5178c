"""Engines for tests, without a launch for each: in this process, or on ranks that many tests share."""

from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from lorafit.config.load import load_draft
from lorafit.engine.engine import Engine
from lorafit.engine.launch.commands import Refused
from lorafit.engine.launch.nodes import Nodes
from lorafit.engine.launch.prepare import checked_plan
from lorafit.engine.rank import Rank
from lorafit.errors import RunError
from lorafit.runs.folder import RunFolder
from lorafit.tasks.rows import RowReader
from lorafit.tasks.task import Job, find_task
from lorafit.world import World


class ThisProcess:
    """The one rank is the test's own process, so a test can look into it or plant a fault there."""

    nproc = 1

    def __init__(self, world):
        self.rank, self.nodes, self.ended = Rank(world), Nodes(), Future()

    def submit(self, method, *arguments):
        future = Future()
        try:
            future.set_result(getattr(self.rank, method)(*arguments))
        except Refused as refusal:
            future.set_exception(refusal.error)
        except BaseException as error:
            self.ended.set_result(error)
            raise
        return future

    def fail(self, failure):
        self.ended.set_result(RunError(*failure.problems))

    def close(self):
        self.rank.close()


def plan_for(recipe, output, *overrides, ranks=1):
    return checked_plan(load_draft(Path(recipe), overrides, {"output_dir": str(output)}), ranks)


@contextmanager
def open_engine(ranks, plan):
    """`ranks` is the `world` fixture, for this process, or the `two_ranks` fixture."""
    if isinstance(ranks, World):
        with closing(ThisProcess(ranks)) as own, Engine.on(own, plan) as engine:
            yield engine
    else:
        with Engine.on(ranks, plan) as engine:
            yield engine


def train(engine, config, resume=False, **hooks):
    task = find_task(config.task)
    task.train(Job(config, resume, **hooks), engine, task.load_data(config, engine.renderer))
    return Path(config.output_dir)


def train_on(ranks, recipe, output, *overrides, resume=False, **hooks):
    """The recipe's task, as its command runs it."""
    request = Path(recipe), overrides, {"output_dir": str(output)}
    draft = load_draft(*request)
    if resume:
        draft = load_draft(*request, RunFolder(output).begun_with(draft.config.task))
    count = 1 if isinstance(ranks, World) else ranks.nproc
    rows = RowReader(resume).read(checked_plan(draft, count).config)
    plan = checked_plan(replace(draft, config=rows.settled(draft.config)), count)
    with open_engine(ranks, plan) as engine:
        find_task(plan.config.task).train(Job(plan.config, resume, **hooks), engine, rows.splits)
    return Path(output)
