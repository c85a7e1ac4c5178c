"""OpenAI's routes, on the base or on any saved sampler."""

import asyncio
import json
import secrets
import time
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from pydantic import Field

from lorafit import Completion, Engine, InputError
from lorafit.rl.dialogue import LONGEST_TOKEN, completion_texts
from lorafit.rl.replies import ReplyParser
from lorafit.server.inputs import TOKENIZING, read_requests, read_tokens, sample_size
from lorafit.server.protocol import MAX_SAMPLES, Body, Chunk, SamplingParams, Text, parse
from lorafit.server.sampling import Sample
from lorafit.server.service import Service, Serving
from lorafit.server.store import SAMPLERS
from lorafit.server.training import Json

PREFIX = "/oai/api/v1"
# OpenAI's fields that would change the answer, with the values at which they do not.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto",),
    "best_of": (1,),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs", "logprobs", "echo"), (0,)),
    **dict.fromkeys(("logit_bias", "suffix", "functions", "reasoning_effort", "audio", "prediction"), ({}, "")),
}

router = APIRouter(prefix=PREFIX)


class Completing(SamplingParams, extra="allow"):
    model: Text
    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stream: bool = False


class TextRequest(Completing):
    prompt: str | list[int]


class Part(Body):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: dict[str, str] = Field(default_factory=dict)


class Message(Body):
    role: str
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None


class ChatRequest(Completing):
    messages: Annotated[list[Message], Field(min_length=1)]
    tools: list[Json] | None = None


@router.get("/models")
def models(service: Serving) -> Json:
    store = service.store
    saved = [str(each) for run in store.run_ids() for each in store.checkpoints(run) if each.kind == SAMPLERS]
    listed = [
        {"id": name, "object": "model", "created": 0, "owned_by": "lorafit"} for name in [service.settings.name, *saved]
    ]
    return {"object": "list", "data": listed}


@router.post("/completions")
async def completions(service: Serving, request: Request) -> Response:
    engine, wanted = service.engine, await asyncio.to_thread(_parse, TextRequest, await request.body())
    prompt = (
        await asyncio.to_thread(_encoded, engine, wanted.prompt) if isinstance(wanted.prompt, str) else wanted.prompt
    )
    sample = await _sampled(service, wanted, prompt)
    texts = (_text(engine, sample, completion) for completion in sample.completions)
    return _answer(wanted, sample, "text_completion", [{"text": text} for text in texts])


@router.post("/chat/completions")
async def chat(service: Serving, request: Request) -> Response:
    engine, wanted = service.engine, await asyncio.to_thread(_parse, ChatRequest, await request.body())
    prompt, parser = await asyncio.to_thread(_rendered, engine, wanted)
    sample, served = await _sampled(service, wanted, prompt), engine.tokenizer.decode(prompt)
    calls_so_far = sum(message.role == "tool" for message in wanted.messages)
    choices: list[Json] = []
    for completion in sample.completions:
        reply = parser.parse(served, _text(engine, sample, completion), calls_so_far, completion.truncated)
        message = {
            key: value for key, value in reply.message.items() if key in ("role", "content", "reasoning_content")
        }
        choices.append({"delta" if wanted.stream else "message": message})
        if reply.calls:
            message["tool_calls"] = [_as_openai(call, index) for index, call in enumerate(reply.calls)]
            choices[-1] |= {"finish_reason": "tool_calls"}
    return _answer(wanted, sample, "chat.completion.chunk" if wanted.stream else "chat.completion", choices)


def _parse[C: Completing](kind: type[C], body: bytes) -> C:
    wanted = parse(kind, body)
    for name, value in (wanted.model_extra or {}).items():
        if value is not None and value not in UNSUPPORTED.get(name, (value,)):
            raise InputError(f"{name}: is not supported")
    return wanted


def _encoded(engine: Engine, text: str) -> list[int]:
    _require_text(engine, len(text), "prompt")
    with TOKENIZING:
        return engine.tokenizer.encode(text)


def _rendered(engine: Engine, wanted: ChatRequest) -> tuple[list[int], ReplyParser]:
    parts = [part for each in wanted.messages if isinstance(each.content, list) for part in each.content]
    urls = [part.image_url.get("url", "") for part in parts if part.type == "image_url"]
    if not all(url.startswith("data:") for url in urls):  # the server reads no file and fetches no URL for a client
        raise InputError("image_url: give the image itself, as a data: URL")
    messages = [message.model_dump(exclude_defaults=True) for message in wanted.messages]
    _require_text(
        engine, len(json.dumps([messages, wanted.tools], ensure_ascii=False)) - sum(map(len, urls)), "messages"
    )
    with TOKENIZING:
        return engine.prompt(messages, wanted.tools), ReplyParser(engine.renderer.template, wanted.tools or [])


def _require_text(engine: Engine, characters: int, name: str) -> None:
    if engine.tokenizer is None:
        raise InputError(f"{name}: the model has no tokenizer")
    if characters > LONGEST_TOKEN * (longest := engine.plan.settings.data.max_length):
        raise InputError(f"{name}: is far longer than the server's data.max_length, {longest:,} tokens")


async def _sampled(service: Service, wanted: Completing, prompt: list[int]) -> Sample:
    engine, clients = service.engine, service.clients
    is_saved = wanted.model.startswith("tinker://")
    weights = service.sampled_weights(None, wanted.model) if is_saved else service.sampled_weights(wanted.model, None)
    prompt = read_tokens([Chunk.model_construct(tokens=prompt)], engine, "prompt")
    # Unlike Tinker's, an empty list of stops here leaves the model's own.
    changes = {"max_tokens": wanted.max_completion_tokens or wanted.max_tokens, "stop": wanted.stop or None}
    requests = read_requests(prompt, wanted.model_copy(update=changes), wanted.n, 0, engine)
    sample = Sample(clients.openai.id, weights, requests)
    size = clients.charge(clients.openai, sample_size(sample))
    service.scheduler.sample(sample)
    await clients.wait(clients.openai, size, sample.future)
    return sample


def _text(engine: Engine, sample: Sample, completion: Completion) -> str:
    request = sample.requests[0]
    [text] = completion_texts(engine.tokenizer, [completion.tokens], request.stop_ids or (), request.stop)
    return text[: min((text.find(stop) for stop in request.stop if stop in text), default=None)]


def _as_openai(call: Json, index: int) -> Json:
    function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
    return call | {"index": index, "function": function}


def _answer(wanted: Completing, sample: Sample, kind: str, choices: list[Json]) -> Response:
    """A stream is the whole answer in one event, since the sampler gives only whole sequences."""
    read, written = len(sample.prompt), sum(len(completion.tokens) for completion in sample.completions)
    answer = {
        "id": f"cmpl-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": wanted.model,
        "choices": [
            {"index": index, "finish_reason": "length" if completion.truncated else "stop", **choice}
            for index, (completion, choice) in enumerate(zip(sample.completions, choices, strict=True))
        ],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }
    if wanted.stream:
        return Response(f"data: {json.dumps(answer)}\n\ndata: [DONE]\n\n", media_type="text/event-stream")
    return JSONResponse(answer)
