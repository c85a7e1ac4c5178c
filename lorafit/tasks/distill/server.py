"""A teacher on a vLLM server. It needs only the routes that any `vllm serve` has."""

from collections.abc import Sequence
from http import HTTPStatus
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lorafit.config.schema import Config
from lorafit.config.teacher import SAME_FAMILY
from lorafit.data.chat.template import LAST, QUESTION, REPLY
from lorafit.data.datum import Datum
from lorafit.errors import InputError
from lorafit.models.tokenizer import Tokenizer
from lorafit.rl.teacher_tokens import Stops
from lorafit.sampling.vllm.client import Refused, Server, concurrently

DECODED_TOGETHER = 16384  # tokens


class ServerTeacher:
    def __init__(self, server: Server, config: Config, tokenizer: Tokenizer) -> None:
        """Refuses a server that lacks the model, the length or the vocabulary."""
        self._server = server
        models = {model["id"]: model for model in server.get("/v1/models")["data"]}
        base = next(model for model in models.values() if not model.get("parent"))
        self._name = config.distill.teacher_name or base["id"]
        if self._name not in models:
            raise InputError(f"distill.teacher_name: {server.url} serves {', '.join(models)}, but not {self._name}.")
        if (needed := config.data.max_length + 1) > base["max_model_len"]:  # it must also sample one token
            raise InputError(
                f"data.max_length: the teacher at {server.url} scores at most {base['max_model_len'] - 1} tokens. "
                f"Lower it, or start the server with --max-model-len {needed}."
            )
        self._check_vocabulary(tokenizer)

    def logprobs(self, data: Sequence[Datum], *, temperature: float = 1.0) -> list[Tensor]:
        assert temperature == 1, "vLLM applies no temperature to a prompt's log-probs"
        return concurrently(self._score, data)

    def stops(self, tokenizer: Tokenizer) -> Stops:
        """The first special token after a reply, as the server renders one. With no template, it is a base model."""
        body = {"model": self._name, "messages": [QUESTION, REPLY], "add_generation_prompt": False}
        try:
            tokens = self._server.post("/tokenize", body, repeatable=True)["tokens"]
        except Refused as refusal:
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
