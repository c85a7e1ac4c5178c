"""What each rank does for each of the Engine's commands. All get the same arguments, and rank 0's answer goes back."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from lorafit.adapters.init import on_more_rows, random_adapter, starting_adapter
from lorafit.adapters.resolve import adapter_spec, build_spec
from lorafit.adapters.spec import AdapterSpec
from lorafit.backends.adapter import AdapterState
from lorafit.backends.build import build_trainer
from lorafit.backends.offload import OffloadedAdapter
from lorafit.backends.protocol import StepResult
from lorafit.backends.trainer import Trainer
from lorafit.config.engine import AdamSettings, EngineSettings, LoraConfig, about_teacher
from lorafit.data.datum import Floats
from lorafit.engine.arguments import Batch
from lorafit.engine.launch.commands import Refused
from lorafit.engine.losses import Loss, Recorder, bind
from lorafit.engine.relay import RelayServer
from lorafit.errors import InputError, RunError
from lorafit.kernels.logprobs import Scoring
from lorafit.models.prompting import Prompting
from lorafit.plan.plan import Plan
from lorafit.plan.teacher import placed_teacher
from lorafit.runs.checkpoint import Checkpoint, Manifest, write_checkpoint
from lorafit.runs.export import export_adapter
from lorafit.sampling.weights import WeightSource
from lorafit.world import World


class Rank:
    plan: Plan
    trainer: Trainer
    teacher: Trainer | None = None  # a second frozen model, which only scores

    def __init__(self, world: World) -> None:
        self.world = world
        self.adapters: dict[int, AdapterState] = {}
        self._offloaded: dict[int, OffloadedAdapter] = {}
        self._losses: dict[int, dict[str, Tensor]] = {}  # this rank's share of each call's, still on the device
        self._relay: RelayServer | None = None
        self._resources, self._offloading = ExitStack(), ExitStack()
        self._base_is_offloaded = False

    def prepare(self, plan: Plan) -> None:
        """This is an Engine's first command. These ranks may have served another Engine before."""
        self.close()
        self.plan = plan

    def load_base(self) -> None:
        self.trainer = build_trainer(self.plan, self.world)
        if teacher := placed_teacher(self.plan):
            with about_teacher():
                self.teacher = build_trainer(teacher, self.world)

    def kernels(self) -> dict[str, Any]:
        return self.trainer.kernels

    def packing(self) -> bool:
        return self.trainer.packing

    def close(self) -> None:
        self._resources.close()
        self.adapters.clear()
        self._offloaded.clear()
        self.teacher, self._relay, self._offloading, self._base_is_offloaded = None, None, ExitStack(), False

    def add_adapter(self, handle: int, settings: EngineSettings, frozen: bool, saved: Checkpoint | None) -> AdapterSpec:
        self.adapters[handle] = self._agreed(lambda: self._new_adapter(settings, frozen, saved))
        return self.adapters[handle].spec

    def add_copy(self, handle: int, original: int, noise: float) -> None:
        """Add a frozen copy, moved by `noise` times its distance from a random adapter."""
        source = self._open_adapter(original)
        self.adapters[handle] = copy = self.trainer.add_adapter(source.spec, None, 0)
        if noise:
            copy.fill(random_adapter(source.spec), moments=False)
        copy.copy_from(source, 1 - noise)

    def remove_adapter(self, handle: int) -> None:
        if handle in self._offloaded:
            self._offloaded.pop(handle).remove()
        else:
            del self.adapters[handle]

    def offload_adapter(self, handle: int, folder: Path) -> None:
        file = folder / f"adapter-{handle}-rank-{self.world.rank}.safetensors"
        self._offloaded[handle] = self._agreed(lambda: OffloadedAdapter(self.adapters[handle], file))
        del self.adapters[handle]

    def reload_adapter(self, handle: int) -> None:
        self.adapters[handle] = self._agreed(lambda: self._offloaded[handle].read(self.trainer))
        self._offloaded.pop(handle).remove()

    def set_optimizer(self, handle: int, optimizer: AdamSettings) -> None:
        self.adapters[handle].optimizer = optimizer

    def reset_optimizer(self, handle: int) -> None:
        self.adapters[handle].reset_optimizer()

    def probe_memory(self) -> None:
        """Run the largest micro-batches with the largest adapter, so that a lack of GPU memory shows at the start."""
        settings = self.plan.settings
        if self.world.device.type == "cuda" and (longest := settings.usage.probe_tokens):
            self.trainer.probe_memory(self._agreed(lambda: self._new_adapter(settings, False, None)), longest)
            if self.teacher:
                self.teacher.probe_memory(None, longest)

    def forward_backward(
        self,
        handle: int,
        call: int,
        batch: Batch,
        loss: Loss,
        options: dict[str, Any],
        scoring: dict[str, Any],
        keep_logprobs: bool,
    ) -> Floats | None:
        loss_fn = bind(loss, batch.inputs, options, self.world.device)
        recorder = Recorder(loss_fn, self.trainer.rank.reports) if keep_logprobs else None
        self._losses[call] = self.trainer.forward_backward(
            self.adapters[handle], batch.data(), recorder or loss_fn, **scoring
        )
        return recorder.logprobs(self.world) if recorder else None

    def losses(self, calls: list[int]) -> dict[int, dict[str, float]]:
        """The loss and metrics of these calls of `forward_backward`."""
        totals: dict[int, Any] = {call: Counter() for call in calls}
        own = {call: {name: value.item() for name, value in self._losses.pop(call).items()} for call in calls}
        for shares in self.world.gather(own):
            for call, share in shares.items():
                totals[call].update(share)
        return {call: dict(total) for call, total in totals.items()}

    def step(self, handle: int, lr: float, clip: float | None) -> StepResult:
        if not self.adapters[handle].passes:
            raise Refused(InputError("step: there is no gradient yet; call forward_backward first"))
        self._losses.clear()  # the Engine has asked for those that anyone can still read
        try:
            return self.trainer.step(self.adapters[handle], lr, clip)
        except RunError as error:  # the guard's verdict is the same on every rank
            raise Refused(error) from None

    def steps(self, handle: int) -> int:
        return self.adapters[handle].steps

    def zero_grad(self, handle: int) -> None:
        self.adapters[handle].discard_gradient()

    def scores(self, handle: int | None, batch: Batch, scoring: Scoring) -> list[NDArray[Any]]:
        """The log-probs and, with `scoring.top`, their tokens."""
        scores = self.trainer.scores(None if handle is None else self.adapters[handle], batch.data(), scoring)
        return [part.numpy() for part in scores if part is not None]

    def teacher_scores(self, batch: Batch, scoring: Scoring) -> list[NDArray[Any]]:
        assert self.teacher is not None
        last = self.teacher.tables[1].rows - 1  # a row that only the student has is scored as the teacher's last
        targets = None if batch.targets is None else batch.targets.clip(max=last)
        batch = replace(batch, tokens=batch.tokens.clip(max=last), targets=targets)
        return [part.numpy() for part in self.teacher.scores(None, batch.data(), scoring) if part is not None]

    def save(self, handle: int, path: Path, manifest: Manifest) -> None:
        if self.adapters[handle].passes:
            raise Refused(InputError("save: a gradient is pending, which it would omit; call step or zero_grad first"))
        state = self.adapters[handle].state()
        self._write(state, lambda: write_checkpoint(path, manifest, state))

    def export(self, handle: int, path: Path, settings: EngineSettings, prompting: Prompting) -> None:
        spec, tensors = self.adapters[handle].spec, self.adapters[handle].tensors()
        self._write(tensors, lambda: export_adapter(path, settings, spec, tensors, prompting))

    def open_sampler(self, address: tuple[str, int], token: bytes) -> tuple[list[int], bool]:
        """Return how many sampling engines each rank drives, and whether they take merged weights.

        The ranks that drive any have connected to `address`.
        """
        from lorafit.sampling.build import open_sampler  # imports transformers' models, which takes seconds

        self.sampler = self._resources.enter_context(open_sampler(self.plan, self.world))
        self._weights = WeightSource(self.plan, self.world)
        if self.sampler.engines:
            self._relay = RelayServer(self.sampler, self.world.rank, address, token)
        return self.world.gather(self.sampler.engines), self.sampler.needs != "adapter"

    def serve(self, handle: int | None, version: str, others: list[str]) -> None:
        """Give the sampler this adapter as it is now, and a colocated one the GPUs. It also keeps the `others`."""
        adapter = self._zero_adapter() if handle is None else self._open_adapter(handle)
        base_extent, extent = self.world.on_leader(lambda: (self.sampler.base_needs, self.sampler.needs))
        if extent != "adapter":
            self._drain()
        if self.plan.offload_base and not self._base_is_offloaded:
            for trainer in filter(None, (self.trainer, self.teacher)):
                self._offloading.enter_context(trainer.base_offloaded())
            self._base_is_offloaded = True
        if base_extent:
            base = self._weights.base_parts(self.trainer, self._zero_adapter(), base_extent)
            self.sampler.load_base(self.trainer.projections, base)
        self.sampler.sync(adapter.spec, self._weights.parts(self.trainer, adapter, extent), version)
        if self._relay:
            self._relay.open(version)
        self.serve_only([version, *others])
        self.world.barrier()  # requests follow rank 0's answer, and may go to any rank

    def serve_only(self, versions: list[str]) -> None:
        """Interrupt the requests of every other version. A version is forgotten once it has none left."""
        if self._relay:
            self._relay.retire_all_but(versions)
            self.sampler.keep_only(self._relay.versions_in_use)

    def sleep(self) -> None:
        if self.plan.settings.rollout.colocate:
            self._drain()
        self.serve_only([])
        self.sampler.sleep()
        self._offloading.close()
        self._base_is_offloaded = False

    def _drain(self) -> None:
        if self._relay:
            self._relay.drain()
        self.world.barrier()  # what follows may be an NCCL collective, which would time out on a long wait

    def _open_adapter(self, handle: int) -> AdapterState:
        """A `serving()` block may outlive its adapter."""
        if handle not in self.adapters:
            raise Refused(InputError("The adapter is closed."))
        return self.adapters[handle]

    def _new_adapter(self, settings: EngineSettings, frozen: bool, saved: Checkpoint | None) -> AdapterState:
        lora, seed, trainer = settings.lora, settings.train.seed, self.trainer
        if saved:  # it keeps its own modules, as the same targets may select more of them by now
            spec = replace(saved.spec.on_tables(trainer.tables), dropout=lora.dropout)
        else:
            spec = adapter_spec(lora, trainer.projections, trainer.tables, settings.model)
        adapter = trainer.add_adapter(spec, None if frozen else settings.optimizer, seed)
        if saved and not frozen:
            trainer.load_state(adapter, on_more_rows(saved.state(), spec), saved.step)
        elif saved:
            trainer.load_adapter(adapter, on_more_rows(saved.adapter(), spec))
        else:
            trainer.load_adapter(adapter, starting_adapter(lora, spec, seed, settings.model))
        return adapter

    def _zero_adapter(self) -> AdapterState:
        """A sampler always serves an adapter, so the base goes as the smallest one, which changes nothing."""
        projections = self.trainer.projections
        first = next(projection.module for projection in projections if not projection.is_expert)
        return self.trainer.add_adapter(build_spec(LoraConfig(rank=1), projections, {first}), None)

    def _write(self, stream: Iterator[Any], write: Callable[[], None]) -> None:
        """Rank 0 writes what all ranks stream to it. All run the stream to its end, even if the disk fills."""

        def feed() -> None:
            try:
                if self.world.is_leader:
                    write()
            finally:
                deque(stream, maxlen=0)

        self._agreed(feed)

    def _agreed[T](self, work: Callable[[], T]) -> T:
        """If `work` fails with a message on any rank, all refuse the command."""
        error = None
        try:
            result = work()
        except (InputError, RunError) as own:
            error = own
        if first := next(filter(None, self.world.share(error)), None):
            raise Refused(first)
        return result
