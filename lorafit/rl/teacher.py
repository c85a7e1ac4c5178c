"""The teacher of a distillation run: a second model, an adapter on the student's base, or a vLLM server."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from http import HTTPStatus
from itertools import batched, islice
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lorafit.config.engine import SAME_FAMILY
from lorafit.config.schema import Config
from lorafit.data.chat.template import LAST, QUESTION, REPLY
from lorafit.data.datum import Datum
from lorafit.data.tokens import Tokens
from lorafit.engine.adapter import Policy, TeacherModel
from lorafit.errors import InputError, RunError
from lorafit.models.tokenizer import Tokenizer
from lorafit.rl.episode import Episode
from lorafit.rl.teacher_tokens import Stops, teacher_stops
from lorafit.run import Run
from lorafit.sampling.vllm.client import Server, ServerRefusal, concurrently

DECODED_TOGETHER = 16384  # tokens
NO_IMAGES = "distill.teacher: a teacher on a server cannot be shown images. Name its model in place of the URL."


class Teacher:
    """Scores sampled tokens by the model that `distill.teacher` names.

    Use it in a `with` block. Open it before the first use of `run.adapter`, so that a server that will not do is
    refused before the student's weights load.
    """

    def __init__(self, run: Run) -> None:
        config, engine, distill = run.config, run.engine, run.config.distill
        if distill.teacher is None:
            raise InputError("distill.teacher: is required. Give a model, an adapter's folder or a vLLM server's URL.")
        self._temperature = config.rollout.temperature
        self._model: ServerTeacher | TeacherModel | Policy
        with ExitStack() as stack:
            if distill.kind == "server":
                if run.rows.has_images:
                    raise InputError(NO_IMAGES)
                server = stack.enter_context(closing(Server(distill.teacher, config.rollout.timeout)))
                self._model = ServerTeacher(server, config, engine.tokenizer)
                stops = self._model.stops(engine.tokenizer)
            else:
                assert engine.teacher is not None
                self._model, stops = engine.teacher, teacher_stops(config)
            self._other_stops = {token: stops.instead_of(token) for token in engine.stop_ids}
            self._resources = stack.pop_all()

    def score(self, episodes: Sequence[Episode]) -> None:
        """Set each episode's `teacher_logprobs`. It may need the trainer's GPUs, so call it after sampling."""
        values = self._logprobs([datum for episode in episodes for datum in episode.datums()])
        if not math.isfinite(sum(values)):
            raise RunError("distill.teacher: its log-probs are not finite. Check its weights.")
        remaining = iter(values)
        for episode in episodes:
            episode.teacher_logprobs = list(islice(remaining, episode.length))

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _logprobs(self, data: list[Datum]) -> list[float]:
        """Return the log-prob of each target. A stop token gets that of stopping there by any of the teacher's tokens.

        Each of those other tokens costs one more Datum, which shares its prefix.
        """
        targets = [(datum, at) for datum in data for at in np.flatnonzero(datum.is_target).tolist()]
        others, places = [], []
        for place, (datum, at) in enumerate(targets):
            for token in self._other_stops.get(int(datum.tokens[at]), ()):
                others.append(Datum(Tokens(datum.tokens, datum.images)[:at] + Tokens([token]), [False] * at + [True]))
                places.append(place)
        by_datum = self._model.logprobs(data + others, temperature=self._temperature) if data else []
        values = [value for each in by_datum for value in each.tolist()]
        for place, other in zip(places, values[len(targets) :], strict=True):
            values[place] = float(np.logaddexp(values[place], other))
        return values[: len(targets)]


class ServerTeacher:
    """A teacher on a vLLM server. It needs only the routes that any `vllm serve` has."""

    def __init__(self, server: Server, config: Config, tokenizer: Tokenizer) -> None:
        """Refuse a server that lacks the model, the length or the vocabulary."""
        self._server = server
        models = {model["id"]: model for model in server.get("/v1/models")["data"]}
        base = next(model for model in models.values() if not model.get("parent"))
        self._name = config.distill.teacher_name or base["id"]
        if self._name not in models:
            raise InputError(f"distill.teacher_name: {server.url} serves {', '.join(models)}, but not {self._name}.")
        if (needed := config.data.max_length + 1) > base["max_model_len"]:  # It must also sample one token.
            raise InputError(
                f"data.max_length: the teacher at {server.url} scores at most {base['max_model_len'] - 1} tokens. "
                f"Lower it, or start the server with --max-model-len {needed}."
            )
        self._check_vocabulary(tokenizer)

    def logprobs(self, data: Sequence[Datum], *, temperature: float = 1.0) -> list[Tensor]:
        assert temperature == 1, "vLLM applies no temperature to a prompt's log-probs"
        if any(datum.images for datum in data):
            raise InputError(NO_IMAGES)
        return concurrently(self._score, data)

    def stops(self, tokenizer: Tokenizer) -> Stops:
        """Find the first special token after a reply that the server renders. With no chat template, take EOS."""
        body = {"model": self._name, "messages": [QUESTION, REPLY], "add_generation_prompt": False}
        try:
            tokens = self._server.post("/tokenize", body, repeatable=True)["tokens"]
        except ServerRefusal as refusal:
            if refusal.status != HTTPStatus.BAD_REQUEST:
                raise
            tokens = []
        special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        after = (token for at, token in enumerate(tokens) if token in special and LAST in tokenizer.decode(tokens[:at]))
        return Stops({next(after, tokenizer.eos_token_id)}, set())

    def _score(self, datum: Datum) -> Tensor:
        tokens = datum.tokens.tolist()
        body = {"model": self._name, "prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
        scored: list[dict[str, Any]] = self._server.complete(body)["choices"][0]["prompt_logprobs"]
        return torch.tensor([scored[at][str(tokens[at])]["logprob"] for at in np.flatnonzero(datum.is_target)])

    def _check_vocabulary(self, tokenizer: Tokenizer) -> None:
        """By default a server does not list its tokens, but it decodes any that it is sent."""
        for tokens in map(list, batched(sorted(tokenizer.get_vocab().values()), DECODED_TOGETHER)):
            answer = self._server.post("/detokenize", {"model": self._name, "tokens": tokens}, repeatable=True)
            if answer["prompt"] != tokenizer.decode(tokens):
                raise InputError(
                    f"distill.teacher: {self._name} at {self._server.url} has another vocabulary than the student: "
                    f"it decodes the tokens from {tokens[0]} to {tokens[-1]} to other text. {SAME_FAMILY}"
                )
