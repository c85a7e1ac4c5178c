"""What to run on the stand-in, what came of it, and which of that is a fault. Imports no torch."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    processors: int
    memory_gib: int
    shared_memory: int  # bytes that one block may ask for


CARDS = {
    "T4": Card("Tesla T4", (7, 5), 40, 15, 65536),
    "A100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 79, 166912),
    "RTX4090": Card("NVIDIA GeForce RTX 4090", (8, 9), 128, 23, 101376),
    "L40S": Card("NVIDIA L40S", (8, 9), 142, 44, 101376),
    "H100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 79, 232448),
    "B200": Card("NVIDIA B200", (10, 0), 148, 178, 232448),
}


@dataclass(frozen=True)
class Case:
    model: str  # a folder of tests/shapes, a folder with a config.json, or a family to make a tiny model of
    settings: str = ""  # KEY=VALUE words
    card: str = "H100"
    layers: int = 2
    changes: dict = field(default_factory=dict)  # to the model's config
    ranks: int = 1
    rank: int = 0
    batches: tuple[str, ...] = ("300,40,170", "50+1100,1500,30,2")  # one a step, as batches.py reads them
    targets: int = 0  # for each position; with 0, its own token
    waits: int = 1  # allowed in a step
    layer_launches: int | None = None  # allowed for a layer; when set, the last step runs again a layer deeper
    compiles_fla: bool = False  # which is slow; otherwise its kernels are only launched
    checks_kernels: bool = False  # run the check before step 1 too, for its launches alone
    offloads_base: bool = False  # before each step, and merges meanwhile, as for a sampler on the same GPU
    plants: tuple[str, ...] = ()  # functions of planted.py

    @property
    def has_images(self):
        return any("@" in batch for batch in self.batches)


class RecordedRows(list):
    """A batch that a real run trained on. `loss` has the arguments of `bind`, and `scoring` the Trainer's options."""

    def __init__(self, rows=(), loss=None, scoring=None):
        super().__init__(rows)
        self.loss, self.scoring = loss, scoring


class Launch(NamedTuple):
    name: str
    shapes: tuple = ()
    bytes: int = 0  # read and written
    flops: int = 0


@dataclass
class Step:
    batch: str = ""
    tokens: int = 0
    launches: list[Launch] = field(default_factory=list)
    collectives: list[str] = field(default_factory=list)
    waits: list[str] = field(default_factory=list)
    peak: int = 0  # bytes of live tensors, at the most
    offloaded: int = 0  # bytes copied to the host
    variants: set[tuple] = field(default_factory=set)  # of the hand-written Triton kernels that were launched
    graphs: int = 0  # compiled in this step
    failed_guards: list[str] = field(default_factory=list)  # why earlier graphs did not serve


@dataclass
class Outcome:
    """The first step may wait and compile as it likes. The others show what every step of a run costs."""

    case: Case
    steps: list[Step] = field(default_factory=list)
    deeper: Step | None = None
    check: Step | None = None
    held: int = 0  # bytes between steps
    estimate: tuple[float, float] = (0, 0)  # the plan's, of those and of what a step adds
    triton_kernels: set[str] = field(default_factory=set)  # hashes of those compiled
    errors: list[str] = field(default_factory=list)  # crashes, and what a GPU would refuse

    def layer_launches(self):
        return Counter(x.name for x in self.deeper.launches) - Counter(x.name for x in self.steps[-1].launches)

    def memory(self):
        """The plan's bytes and the last step's. They compare if that is one example of `data.max_length`."""
        measured = self.held, self.steps[-1].peak - self.held
        return dict(zip(("between steps", "added by a step"), zip(self.estimate, measured, strict=True), strict=True))

    def faults(self):
        faults = list(dict.fromkeys(self.errors))
        for step in self.steps[1:]:
            if len(step.waits) > self.case.waits:
                places = ", ".join(f"{count} x {wait}" for wait, count in Counter(step.waits).items())
                faults.append(f"extra wait: {self.case.waits} allowed, and batch {step.batch} has {places}")
            if step.graphs:
                faults.append(f"new graph: batch {step.batch} compiled {step.graphs}. {'; '.join(step.failed_guards)}")
        for step in self.steps if self.check else ():
            faults += [f"unchecked kernel: {variant}" for variant in step.variants - self.check.variants]
        if self.deeper and self.deeper.graphs:
            faults.append(f"new graph: one more layer compiled {self.deeper.graphs}")
        if self.deeper and (count := self.layer_launches().total()) > self.case.layer_launches:
            faults.append(f"over budget: {count} launches a layer, and {self.case.layer_launches} allowed")
        return faults
