"""A Request as vLLM's JSON, and its answer as Completions.

The token route needs no detokenising, which costs a server's one API process most of its time. A server that was
started without it is asked by OpenAI's route.
"""

import math
from functools import cached_property
from typing import Any

from lorafit.config.engine import ModelConfig
from lorafit.data.tokens import Tokens, images_in, with_placeholders
from lorafit.errors import InputError, RunError
from lorafit.models.families import read_vision
from lorafit.models.families.vision import Vision
from lorafit.models.files import read_config
from lorafit.models.tokenizer import Tokenizer, load_tokenizer
from lorafit.sampling.protocol import Completion, Request
from lorafit.sampling.vllm.client import GENERATE, Server
from lorafit.sampling.vllm.sync import Sync

type Json = dict[str, Any]
type Logprobs = tuple[list[float], list[dict[int, float]]]  # of each sampled token, and of the likeliest at its place

# A server fills in what a request leaves out from the model's generation_config.json.
PLAIN_SAMPLING = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
NOT_FINITE = -9999.0  # vLLM sends this for NaN and minus infinity.


class ImagePrompts:
    """vLLM takes a prompt with one placeholder for each image, and expands those itself."""

    def __init__(self, model: ModelConfig) -> None:
        self._model = model

    def fields(self, server: Server, tokens: Tokens) -> Json:
        if not server.has_token_routes:
            raise RunError(f"To take images, vLLM at {server.url} must be started with --enable-scale-out.")
        vision = self._vision
        ids, spans = with_placeholders(tokens, vision, self._tokenizer), tokens.images
        if ids.count(vision.placeholder_id) > len(spans) + tokens[spans[-1].stop :].count(vision.placeholder_id):
            raise InputError("prompt: has an image's placeholder as a plain token, where vLLM would put a later image")
        parts = [{"type": "image_url", "url": span.image.data_url()} for span in spans]
        return {"token_ids": ids, "content_parts": parts, "return_token_ids": True}

    @cached_property
    def _vision(self) -> Vision:
        vision = read_vision(read_config(self._model.path, self._model.revision))
        assert vision is not None, "the Sampler has checked the images"
        return vision

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._model)


def ask(server: Server, model: str | None, request: Request, request_id: str, images: ImagePrompts) -> Json:
    if (request.drops_tokens or request.temperature not in (0, 1)) and not server.has_processed_logprobs:
        raise RunError(
            f"The log-probs of vLLM at {server.url} ignore temperature, top_p and top_k. "
            "Start it with --logprobs-mode processed_logprobs."
        )
    sampling = PLAIN_SAMPLING | {
        "n": request.count if request.temperature else 1,  # vLLM makes only one greedy completion of a prompt
        "max_tokens": request.max_tokens,
        "seed": request.seed,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "top_k": request.top_k,
        "stop": request.stop,
        "skip_special_tokens": False,  # in the text that is searched for stop strings
        "spaces_between_special_tokens": False,
        "stop_token_ids": request.stop_ids,
        "ignore_eos": request.stop_ids is not None,  # They hold the model's own, unless the caller left those out.
        "logprobs": request.top_logprobs,
    }
    body: Json = {"model": model, "request_id": request_id}
    if spans := images_in(request.tokens):
        body |= images.fields(server, Tokens(request.tokens))
    if server.has_token_routes:
        body["sampling_params"] = sampling | {"detokenize": bool(request.stop)}
        answer = server.complete({"token_ids": request.tokens} | body, GENERATE)
        if spans and answer["prompt_token_ids"] != request.tokens:
            raise RunError(
                f"vLLM at {server.url} made {len(answer['prompt_token_ids'])} tokens of a prompt with images, which "
                f"are not the trainer's {len(request.tokens)}. "
                f"Start it with --mm-processor-kwargs '{spans[0].settings}'."
            )
        return answer
    wanted = dict.fromkeys(["return_token_ids", "return_tokens_as_token_ids", "return_weight_versions"], True)
    return server.complete(body | {"prompt": request.tokens} | sampling | wanted)


def read(server: Server, sync: Sync, version: str, request: Request, answer: Json, may_abort: bool) -> list[Completion]:
    completions = []
    for choice in sorted(answer["choices"], key=lambda choice: choice["index"]):
        reason, tokens = choice["finish_reason"], list(choice["token_ids"] or ())
        if reason not in ("stop", "length") and not (reason == "abort" and may_abort):
            raise RunError(f"vLLM at {server.url} ended a completion with {reason!r}. Is another client pausing it?")
        sampled, likeliest = _logprobs(choice["logprobs"], server.has_token_routes) if tokens else ([], [])
        completion = Completion(
            tokens,
            [value if value > NOT_FINITE else math.nan for value in sampled],
            truncated=reason != "stop",
            version=sync.version_of(answer, choice) if tokens else version,
            top_logprobs=[_best(each, request.top_logprobs) for each in likeliest] if request.top_logprobs else [],
        )
        completions.append(completion)
    return completions * (request.count // len(completions))


def _logprobs(sent: Json, by_token_route: bool) -> Logprobs:
    if by_token_route:
        likeliest = [{top["token_id"]: top["logprob"] for top in each["top_logprobs"]} for each in sent["content"]]
        return [each["logprob"] for each in sent["content"]], likeliest
    named = (each or {} for each in sent["top_logprobs"])
    likeliest = [{int(name.removeprefix("token_id:")): value for name, value in each.items()} for each in named]
    return sent["token_logprobs"], likeliest


def _best(logprobs: dict[int, float], count: int) -> list[tuple[int, float]]:
    """vLLM lists the sampled token too, however unlikely it is."""
    return sorted((pair for pair in logprobs.items() if pair[1] > NOT_FINITE), key=lambda pair: -pair[1])[:count]
