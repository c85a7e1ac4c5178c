"""All that the routes work with."""

import secrets
from typing import Annotated

from fastapi import Depends, Request

from lorafit import Engine, InputError
from lorafit.server.clients import Clients
from lorafit.server.pool import Pool, Weights
from lorafit.server.protocol import Lora
from lorafit.server.scheduler import Scheduler
from lorafit.server.settings import ServerSettings
from lorafit.server.store import Address, Store
from lorafit.server.training import Training


class Service:
    """The routes read the engine's settings and its tokenizer. Only the scheduler's thread calls its verbs."""

    def __init__(self, engine: Engine, settings: ServerSettings, store: Store) -> None:
        self.engine, self.settings, self.store = engine, settings, store
        engine.renderer = engine.renderer  # so an adapter that is loaded does not copy the tokenizer
        pool = Pool(engine, store.offloaded)
        self.scheduler = Scheduler(engine, pool, None if settings.turn_tokens == "auto" else settings.turn_tokens)
        self.training = Training(engine, pool, store, self.scheduler.turn_tokens)
        self.clients = Clients(settings, self.scheduler, self.training)
        self.link_secret = secrets.token_bytes()

    def require_base(self, name: str | None) -> None:
        if name not in (None, self.settings.name, self.engine.plan.settings.model.path):
            raise InputError(
                f"The model {name!r} is not on this server, which has {self.settings.name!r} and its adapters. "
                "A teacher must be one of those too."
            )

    def require_planned(self, lora: Lora) -> Lora:
        if lora.rank > (most := self.settings.max_rank):
            raise InputError(f"rank: {lora.rank} is above the server.max_rank that memory is planned for, {most}")
        if lora.train_unembed and not self.settings.train_unembed:
            raise InputError("train_unembed: this server has server.train_unembed=false, so pass train_unembed=False")
        return lora

    def saved_lora(self, address: Address) -> Lora:
        """The server may have had other settings when it saved this."""
        return self.require_planned(self.store.run(address.run).lora)

    def sampled_weights(self, base_model: str | None, path: str | None) -> Weights | None:
        """None is the base."""
        self.require_base(base_model)
        if not path:
            return None
        return self.training.saved_weights(address := Address.parse(path), self.saved_lora(address).rank)


async def _service(request: Request) -> Service:
    return request.app.state.service


Serving = Annotated[Service, Depends(_service)]
