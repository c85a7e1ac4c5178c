"""Tinker's training verbs, on the Engine's. They run on the Engine's thread, except where one says otherwise."""

import logging
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import pyrage

from lorafit import Adapter, Datum, Engine, InputError
from lorafit.runs.files import new_folder
from lorafit.server.inputs import LOSSES, Pass
from lorafit.server.outputs import pass_output
from lorafit.server.pool import Pool, Weights
from lorafit.server.protocol import Lora, OptimStep, Save, SaveExternal, SaveWeights
from lorafit.server.scheduler import Work
from lorafit.server.store import EXTERNAL, SAMPLERS, STATES, Address, RunRecord, Store

log = logging.getLogger(__name__)

type Json = dict[str, Any]

ALPHA = 32  # the cookbook's learning rates assume it
MLP = ["linear_fc1", "linear_fc2"]  # they stand for the MLP's and the experts' projections in every family
STAND_IN = (
    "%s uses stable_reinforce, whose formula is not published. Masked importance sampling stands in for it: "
    "-ratio * advantage where 0.5 <= ratio <= 5 and 0 elsewhere, plus its KL term. docs/server.md has more."
)


@dataclass(eq=False)
class Model:
    record: RunRecord
    weights: Weights
    inflight: Weights | None = None  # what its `inflight` samplers serve now
    is_saved: bool = True  # whether a state holds its last step
    knows_stand_in: bool = False

    @property
    def id(self) -> str:
        return self.record.id


class Training:
    def __init__(self, engine: Engine, pool: Pool, store: Store, turn_tokens: int) -> None:
        self._engine, self._pool, self._store, self._turn_tokens = engine, pool, store, turn_tokens
        self.models: dict[str, Model] = {}  # those that are open
        self._saved: WeakValueDictionary[Address, Weights] = WeakValueDictionary()

    def new_weights(self, lora: Lora) -> Weights:
        """Any thread may call this and the next two, which only say how to make an adapter."""
        layers = ["all-linear"] if lora.train_attn else MLP if lora.train_mlp else []
        make = partial(
            self._engine.adapter,
            rank=lora.rank,
            alpha=ALPHA,
            target_modules=layers + ["lm_head"] * lora.train_unembed,
            exclude_modules=MLP if lora.train_attn and not lora.train_mlp else [],
            seed=secrets.randbits(32) if lora.seed is None else lora.seed % 2**32,
        )
        return Weights(lora.rank, make, trainable=True)

    def continued_weights(self, address: Address, rank: int, with_optimizer: bool) -> Weights:
        def make() -> Adapter:
            adapter = self._engine.load(self._store.folder(address))
            if not with_optimizer:
                adapter.reset_optimizer()
            return adapter

        if address.kind != STATES:
            raise InputError(f"{address} holds no training state. Give a path that save_state returned.")
        return Weights(rank, make, trainable=True)

    def saved_weights(self, address: Address, rank: int) -> Weights:
        """All the samplers of a checkpoint share one adapter."""
        if address.kind == EXTERNAL:
            raise InputError(f"{address} is for download. Sample from what save_weights_for_sampler returns.")
        folder = self._store.folder(address)
        load = partial(self._engine.load, folder, frozen=True)
        make = load if address.kind == STATES else partial(self._engine.adapter, from_adapter=folder, frozen=True)
        return self._saved.setdefault(address, Weights(rank, make))

    def create(self, model: Model) -> Json:
        try:
            self._store.add_run(model.record)
            self._pool.adapter(model.weights)
        except Exception as error:
            self._pool.close(model.weights, f"The model could not be made: {error}")
            raise
        self.models[model.id] = model
        log.info("Opened %s, of rank %d.", model.id, model.weights.rank)
        return {"model_id": model.id}

    def forward_backward(self, model: Model, request: Pass) -> Work[bytes]:
        """Where a large batch is cut depends on it alone, so other clients cannot change its result."""
        first, *others = turns = list(_turns(request.data, self._turn_tokens))
        for data in others:  # a request that is refused must not have added part of its gradient
            self._engine.check(data)
        if request.loss_fn == "stable_reinforce" and not model.knows_stand_in:
            log.warning(STAND_IN, model.id)
            model.knows_stand_in = True
        name, total, found = LOSSES[request.loss_fn].name, 0.0, []
        for data in turns:
            if data is not first:
                yield
            adapter = self._pool.adapter(model.weights)
            if request.forward_only:
                logprobs = adapter.logprobs(data)
                total += self._engine.loss(data, logprobs, name, **request.options)
            else:
                result = adapter.forward_backward(data, name, keep_logprobs=True, **request.options)
                logprobs, total = result.logprobs, total + result.loss
            found += [values.numpy() for values in logprobs]
        return pass_output(found, {"loss:sum": total})

    def optim_step(self, model: Model, request: OptimStep) -> Json:
        adapter, adam = self._pool.adapter(model.weights), request.adam_params
        adapter.set_optimizer(betas=(adam.beta1, adam.beta2), eps=adam.eps, weight_decay=adam.weight_decay)
        result = adapter.step(adam.learning_rate, adam.grad_clip_norm or None)
        model.is_saved = False
        return {"metrics": {"grad_norm": result.grad_norm}}

    def save_state(self, model: Model, request: SaveWeights) -> Json:
        address = _address(model, STATES, request)
        self._store.save(address, self._pool.adapter(model.weights).save, request, request.overwrite)
        self._close_samplers(address, "overwritten")
        model.is_saved = True
        return {"path": str(address)}

    def save_for_sampler(self, model: Model, request: Save) -> Json:
        address = _address(model, SAMPLERS, request)
        self._store.save(address, self._pool.adapter(model.weights).export, request)
        return {"path": str(address)}

    def snapshot(self, model: Model, is_inflight: bool) -> Weights:
        weights = self._pool.snapshot(model.weights, model.id)
        if is_inflight:
            model.inflight = weights
        return weights

    def save_external(self, model: Model, request: SaveExternal) -> Json:
        address, adapter = _address(model, EXTERNAL, request), self._pool.adapter(model.weights)
        recipients = [_recipient(key) for key in request.age_encryption_recipients or ()]

        def encrypted(folder: Path) -> None:
            with new_folder(folder, private=True) as filling, tempfile.TemporaryDirectory(dir=filling) as plain:
                for file in [each for each in adapter.export(plain).rglob("*") if each.is_file()]:
                    target = filling / f"{file.relative_to(plain)}.age"
                    target.parent.mkdir(parents=True, exist_ok=True)
                    pyrage.encrypt_file(str(file), str(target), recipients)

        self._store.save(address, encrypted if recipients else adapter.export, request)
        return {"path": str(address)}

    def delete(self, address: Address) -> None:
        self._store.delete(address)
        self._close_samplers(address, "deleted")

    def delete_if_expired(self, address: Address) -> None:
        """Its client may have renewed it since it was found."""
        if self._store.has_expired(address):
            self.delete(address)

    def keep(self, model: Model) -> None:
        """Save a model whose client cannot, as of its last step."""
        adapter = self._pool.adapter(model.weights)
        adapter.zero_grad()
        path = self.save_state(model, SaveWeights(path=f"autosave-{adapter.steps:06d}", overwrite=True))["path"]
        log.info("Saved %s", path)

    def close(self, model: Model, why: str, is_abandoned: bool) -> None:
        """If an abandoned model cannot be saved it stays open, and a signal tries again."""
        if is_abandoned and not model.is_saved:
            self.keep(model)
        self._pool.close(model.weights, why)
        self._pool.close_snapshots(model.id, why)
        self.models.pop(model.id, None)

    def _close_samplers(self, address: Address, how: str) -> None:
        if weights := self._saved.pop(address, None):
            self._pool.close(weights, f"{address} was {how} after this sampler was made.")


def _turns(data: Sequence[Datum], most_tokens: int) -> Iterator[list[Datum]]:
    """The Datums of one call must also have as many targets at a position."""
    turn: list[Datum] = []
    tokens = 0
    for datum in data:
        if turn and (tokens + len(datum) > most_tokens or datum.weights.shape[1:] != turn[0].weights.shape[1:]):
            yield turn
            turn, tokens = [], 0
        turn.append(datum)
        tokens += len(datum)
    yield turn


def _address(model: Model, kind: str, request: Save) -> Address:
    return Address.of(model.id, kind, request.path or "")


def _recipient(key: str) -> Any:
    try:
        return (pyrage.x25519 if key.startswith("age1") else pyrage.ssh).Recipient.from_str(key)
    except pyrage.RecipientError:
        raise InputError("age_encryption_recipients: give age1... keys or SSH public keys") from None
