"""The routes of the SDK's ServiceClient, TrainingClient and SamplingClient."""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NoReturn

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from google.protobuf.message import DecodeError
from tinker.proto import tinker_public_pb2 as pb

from lorafit.errors import InputError
from lorafit.server import protocol
from lorafit.server.clients import SamplerSession, failure, sampler_name
from lorafit.server.inputs import MAX_DATA, read_pass, read_requests, read_tokens, sample_size
from lorafit.server.outputs import sample_output
from lorafit.server.pool import Weights
from lorafit.server.protocol import Body, parse
from lorafit.server.sampling import Sample
from lorafit.server.scheduler import Work, at_once
from lorafit.server.service import Service, Serving
from lorafit.server.store import Address, RunRecord
from lorafit.server.training import Json, Model

POLL_SECONDS = 30  # the SDK gives up on a poll after 45, and then sends the next without a pause
CONNECTIONS_A_SAMPLER = 1000  # each waiting sample holds one

router = APIRouter(prefix="/api/v1")


@router.get("/healthz")
async def health() -> Json:
    return {"status": "ok"}


@router.get("/get_server_capabilities")
async def capabilities(service: Serving) -> Json:
    length = service.engine.plan.settings.data.max_length
    model = {"model_name": service.settings.name, "max_context_length": length, "trainable": True, "sampleable": True}
    return {"supported_models": [model]}


@router.post("/client/config")
async def client_config(service: Serving) -> Json:
    """The SDK cuts a call into requests of this size. They are large, so that most calls fail or count as a whole."""
    return {
        "parallel_fwdbwd_chunks": False,
        "fwdbwd_max_chunk_len": MAX_DATA,
        "fwdbwd_max_chunk_bytes_count": (service.settings.max_body_mib << 20) // 2,
        "sample_max_concurrent_requests": CONNECTIONS_A_SAMPLER,
    }


@router.post("/client/dynamic_config")
async def dynamic_config() -> Json:
    return {"sample_cancel_enabled": True}


@router.post("/telemetry")
async def discard_telemetry() -> Json:
    return {"status": "accepted"}


@router.post("/create_session")
async def create_session(service: Serving) -> Json:
    return {"session_id": service.clients.new_session().id}


@router.post("/session_heartbeat")
async def heartbeat(service: Serving, request: protocol.InSession) -> Response:
    if request.session_id not in service.clients.sessions:
        return JSONResponse({"detail": "The session has ended."}, 410)
    service.clients.session(request.session_id)
    return JSONResponse({})


@router.post("/sessions/{session_id}/finish")
async def finish(service: Serving, session_id: str, request: protocol.Finish) -> Json:
    if session := service.clients.sessions.get(session_id):
        service.clients.end(session, is_abandoned=request.reason.get("type") != "success")
    return {}


@router.post("/create_model")
async def create_model(service: Serving, request: protocol.CreateModel) -> Json:
    service.require_base(request.base_model)
    lora = service.require_planned(request.lora_config)
    return _open_model(service, request, lora, service.training.new_weights(lora))


@router.post("/load_weights")
async def load_weights(service: Serving, request: protocol.LoadWeights) -> Json:
    service.require_base(request.base_model)
    lora = service.saved_lora(address := Address.parse(request.path))
    return _open_model(
        service, request, lora, service.training.continued_weights(address, lora.rank, request.optimizer)
    )


def _open_model(service: Service, request: protocol.NewModel, lora: protocol.Lora, weights: Weights) -> Json:
    session = service.clients.session(request.session_id)
    model_id = f"{session.id}:train:{request.model_seq_id}"  # the SDK works this out for itself
    if model_id not in session.models:
        record = RunRecord(id=model_id, lora=lora, user_metadata=request.user_metadata, created=datetime.now(UTC))
        service.clients.add_model(Model(record, weights))
    return {"request_id": model_id, "model_id": model_id}


@router.post("/get_info")
async def get_info(service: Serving, request: protocol.OfModel) -> Json:
    model = service.clients.sequence(request.model_id).model
    data = {"model_name": service.settings.name}
    return {"model_id": model.id, "model_data": data, "is_lora": True, "lora_rank": model.weights.rank, **data}


@router.post("/forward_backward")
async def forward_backward(service: Serving, request: Request) -> Json:
    clients, body = service.clients, await request.body()
    try:
        message = pb.ForwardBackwardRequest.FromString(body)
    except DecodeError:
        raise InputError("The request is not the protobuf ForwardBackwardRequest. Use a newer tinker.") from None
    if message.seq_id < 1:
        raise InputError("seq_id: a model's requests count from 1")
    sequence = clients.sequence(message.model_id)
    if not clients.has_had(sequence, message.seq_id):
        clients.require_room(clients.session(message.model_id), len(body))
        try:
            wanted = await asyncio.to_thread(read_pass, message, service.engine)
            size, work = wanted.size, service.training.forward_backward(sequence.model, wanted)
        except InputError as error:
            size, work = 0, at_once(_refuse, str(error))
        clients.enqueue(sequence, message.seq_id, size, work)
    return {"request_id": f"{message.model_id}:{message.seq_id}"}


@router.post("/optim_step")
async def optim_step(service: Serving, request: Request) -> Json:
    return await _in_turn(service, request, protocol.OptimStep, service.training.optim_step)


@router.post("/save_weights")
async def save_weights(service: Serving, request: Request) -> Json:
    return await _in_turn(service, request, protocol.SaveWeights, service.training.save_state)


@router.post("/save_weights_external")
async def save_weights_external(service: Serving, request: Request) -> Json:
    return await _in_turn(service, request, protocol.SaveExternal, service.training.save_external)


@router.post("/save_weights_for_sampler")
async def save_weights_for_sampler(service: Serving, request: Request) -> Json:
    loop = asyncio.get_running_loop()

    def save(model: Model, wanted: protocol.SaveForSampler) -> Json:
        if (number := wanted.sampling_session_seq_id) is None:
            return service.training.save_for_sampler(model, wanted)
        weights = service.training.snapshot(model, is_inflight := wanted.kind == "inflight")
        sampler = SamplerSession((lambda: model.inflight) if is_inflight else lambda: weights)
        name = sampler_name(model.id, number)
        loop.call_soon_threadsafe(service.clients.add_sampler, name, sampler)  # it runs before the result is read
        return {"sampling_session_id": name}

    return await _in_turn(service, request, protocol.SaveForSampler, save)


async def _in_turn[B: Body](
    service: Service, request: Request, kind: type[B], verb: Callable[[Model, B], Json]
) -> Json:
    """A wrong request takes its turn too, and fails then. Otherwise the next would wait for its seq_id."""
    body = await request.body()
    place = parse(protocol.InSequence, body)
    sequence = service.clients.sequence(place.model_id)
    work: Work[Any] = at_once(lambda: verb(sequence.model, parse(kind, body)))
    service.clients.enqueue(sequence, place.seq_id, len(body), work)
    return {"request_id": f"{place.model_id}:{place.seq_id}"}


def _refuse(problem: str) -> NoReturn:
    raise InputError(problem)


@router.post("/create_sampling_session")
async def create_sampler(service: Serving, request: protocol.CreateSampler) -> Json:
    name = sampler_name(service.clients.session(request.session_id).id, request.sampling_session_seq_id)
    weights = service.sampled_weights(request.base_model, request.model_path)
    service.clients.add_sampler(name, SamplerSession(lambda: weights, request.model_path))
    return {"sampling_session_id": name}


@router.post("/join_sampling_session")
async def join_sampler(service: Serving, request: protocol.OfSampler) -> Json:
    """Each copy of a SamplingClient gets a range of seq_ids of its own."""
    return {"client_counter": next(service.clients.sampler(request.sampling_session_id).clones)}


@router.get("/samplers/{name}")
async def get_sampler(service: Serving, name: str) -> Json:
    return {"sampler_id": name, "base_model": service.settings.name, "model_path": service.clients.sampler(name).path}


@router.post("/asample")
async def asample(service: Serving, request: Request) -> Json:
    clients = service.clients
    wanted, sample = await asyncio.to_thread(_read_sample, service, await request.body())
    request_id = f"{wanted.sampling_session_id}:{wanted.seq_id}"
    sample.weights = clients.sampler(wanted.sampling_session_id).weights()
    if request_id not in clients.tickets:
        clients.open_ticket(request_id, sample_size(sample), sample.future, lambda _: sample_output(sample))
        service.scheduler.sample(sample)
    return {"request_id": request_id, "sample_sequence_ids": [f"{request_id}:{n}" for n in range(wanted.num_samples)]}


def _read_sample(service: Service, body: bytes) -> tuple[protocol.SampleRequest, Sample]:
    wanted, engine = parse(protocol.SampleRequest, body), service.engine
    for name in ("target_prompt_logprobs", "prompt_alt_tokens_k"):
        if getattr(wanted, name):
            raise InputError(f"{name}: is not supported")
    if (top_k := wanted.topk_prompt_logprobs) > engine.vocabulary:
        raise InputError(f"topk_prompt_logprobs: the model has only {engine.vocabulary} tokens")
    prompt = read_tokens(wanted.prompt.chunks, engine, "prompt")
    requests = read_requests(prompt, wanted.sampling_params, wanted.num_samples, wanted.topk_sample_logprobs, engine)
    scored = (
        min(wanted.prompt_logprobs_last_n or len(prompt), len(prompt) - 1) if wanted.prompt_logprobs or top_k else 0
    )
    client = wanted.sampling_session_id.partition(":")[0]
    return wanted, Sample(client, None, requests, scored, bool(wanted.prompt_logprobs), top_k)


@router.post("/retrieve_future")
async def retrieve(service: Serving, request: protocol.OfRequest) -> Response:
    if (ticket := service.clients.tickets.get(request.request_id)) is None:
        return failure(
            InputError("The result is gone: it has expired, or the server has restarted. Nothing ran twice.")
        )
    if not (await asyncio.wait([ticket.response], timeout=POLL_SECONDS))[0]:
        return JSONResponse({"type": "try_again", "request_id": request.request_id, "queue_state": "active"}, 408)
    return ticket.read()


@router.post("/cancel_future")
async def cancel(service: Serving, request: protocol.OfRequest) -> Json:
    if ticket := service.clients.tickets.get(request.request_id):
        service.scheduler.cancel(lambda sample: sample.future is ticket.future, "The request was cancelled.")
    return {}
