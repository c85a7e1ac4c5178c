"""Turns what a client sends to train on or to sample from into Datums and Requests, or says what is wrong with it."""

import math
import secrets
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tinker.proto import tinker_public_pb2 as pb

from lorafit import Datum, Engine, InputError, Request
from lorafit.data.datum import check_vocabulary
from lorafit.data.tokens import ImageSpan, Tokens, images_in
from lorafit.models.image import Image
from lorafit.server.protocol import MAX_TOP_K, Chunk, SamplingParams
from lorafit.server.sampling import Sample

MAX_DATA = 16_384  # of one request
MAX_TARGETS = 2**23  # of one request, counting each of a position's K; also the most tokens that one may sample
BYTES_A_TARGET = 32  # about what a queued target holds, with its inputs and its result
DTYPES = {pb.DTYPE_FLOAT32: np.float32, pb.DTYPE_INT64: np.int64, pb.DTYPE_INT32: np.int32}
TOKENIZING = threading.Lock()  # requests are read on many threads, and a tokenizer is not safe on several


class TinkerLoss(NamedTuple):
    name: str  # the Engine's
    inputs: dict[str, str]  # the Engine's name for each
    config: tuple[str, ...] = ()


POLICY_INPUTS = {"logprobs": "sampled", "advantages": "advantage"}
CLIP = ("clip_low_threshold", "clip_high_threshold")
LOSSES = {
    # Every position is a target, since the client wants the log-probs of those with weight 0 too.
    "cross_entropy": TinkerLoss("cross_entropy", {"weights": "mask"}),
    "importance_sampling": TinkerLoss("importance_sampling", POLICY_INPUTS),
    "ppo": TinkerLoss("ppo", POLICY_INPUTS, CLIP),
    "cispo": TinkerLoss("cispo", POLICY_INPUTS, CLIP),
    "dro": TinkerLoss("dro", POLICY_INPUTS, ("beta",)),
    "gspo": TinkerLoss("gspo", POLICY_INPUTS | {"sequence_ratio_mask": "mask"}, CLIP),
    "stable_reinforce": TinkerLoss("masked_importance_sampling", POLICY_INPUTS, ("kl_coeff", "kl_estimator")),
}


@dataclass(frozen=True)
class Pass:
    """A forward pass, and unless it is `forward_only` a backward one."""

    data: list[Datum]
    loss_fn: str
    options: dict[str, Any]
    forward_only: bool

    @property
    def size(self) -> int:
        return sum(BYTES_A_TARGET * datum.weights.size + _image_bytes(datum.images) for datum in self.data)


def read_pass(request: pb.ForwardBackwardRequest, engine: Engine) -> Pass:
    if (loss := LOSSES.get(request.loss_fn)) is None:
        raise InputError(f"loss_fn: {request.loss_fn[:80]!r} is not supported; use {', '.join(LOSSES)}")
    if request.head_losses:
        raise InputError("head_losses: extra heads are not supported")
    options: dict[str, Any] = dict(request.loss_fn_config)
    options |= {
        key: each.text if each.HasField("text") else each.number for key, each in request.loss_fn_config_v2.items()
    }
    if unknown := options.keys() - {*loss.config}:
        takes = ", ".join(loss.config) or "nothing"
        raise InputError(f"loss_fn_config: {request.loss_fn} takes {takes}, and not {min(unknown)[:80]!r}")
    if not 0 < len(request.data) <= MAX_DATA:
        raise InputError(f"data: give 1 to {MAX_DATA:,} datums in one request, not {len(request.data):,}")
    data, targets = [], 0
    for number, message in enumerate(request.data):
        try:
            data.append(_datum(message, request.loss_fn, engine))
        except InputError as error:
            raise InputError(f"data[{number}].{error}") from None
        if (targets := targets + data[-1].weights.size) > MAX_TARGETS:
            raise InputError(f"data: one request may have {MAX_TARGETS:,} targets; send these in several calls")
    return Pass(data, request.loss_fn, options, request.forward_only)


def read_tokens(chunks: Iterable[Chunk], engine: Engine, name: str) -> list[int]:
    """There must be room after them for one more token, which is predicted or sampled."""
    tokens = Tokens()
    for chunk in chunks:
        if chunk.type == "encoded_text":
            tokens += chunk.tokens
        elif chunk.type == "image":
            tokens += _image_tokens(chunk, engine, name)
        else:
            raise InputError(f"{name}: a chunk of type {chunk.type!r} is not supported; send encoded_text or image")
        if len(tokens) >= (longest := engine.plan.settings.data.max_length):
            raise InputError(
                f"{name}: has {len(tokens):,} tokens or more, and with the one that follows it must fit the server's "
                f"data.max_length, {longest:,}"
            )
    if not tokens:
        raise InputError(f"{name}: has no tokens")
    check_vocabulary(np.array(tokens), engine.vocabulary, name)
    return tokens


def read_requests(
    prompt: list[int], params: SamplingParams, count: int, top_logprobs: int, engine: Engine
) -> list[Request]:
    """Returns a Request for each sequence, so that a large group can share the sampler with other clients."""
    longest = engine.plan.settings.data.max_length
    max_tokens = params.max_tokens or longest - len(prompt)
    if len(prompt) + max_tokens > longest:
        raise InputError(
            f"max_tokens: {max_tokens:,} after a prompt of {len(prompt):,} is over the server's "
            f"data.max_length, {longest:,}"
        )
    if count * max_tokens * (1 + top_logprobs) > MAX_TARGETS:
        raise InputError(f"num_samples: one request may ask for {MAX_TARGETS:,} log-probs; send these in several")
    stops = [params.stop] if isinstance(params.stop, str) else params.stop or []
    texts, ids = ([stop for stop in stops if isinstance(stop, kind)] for kind in (str, int))
    check_vocabulary(np.array(ids), engine.vocabulary, "stop")
    stop_ids = [] if params.stop == [] else [*engine.stop_ids, *ids]
    seeds = np.random.SeedSequence(secrets.randbits(64) if params.seed is None else params.seed % 2**64)
    settings: dict[str, Any] = {"stop": texts, "stop_ids": stop_ids, "top_logprobs": top_logprobs}
    settings |= {"temperature": params.temperature, "top_p": params.top_p, "top_k": max(params.top_k, 0)}
    return [Request(prompt, 1, max_tokens, int(seed), **settings) for seed in seeds.generate_state(count)]


def sample_size(sample: Sample) -> int:
    """About how many bytes it holds by the time that it is done."""
    written = sum(request.max_tokens * (1 + request.top_logprobs) for request in sample.requests)
    targets = len(sample.prompt) + sample.scored * sample.top_k + written
    return BYTES_A_TARGET * targets + _image_bytes(images_in(sample.prompt))


def _image_tokens(chunk: Chunk, engine: Engine, name: str) -> list[int]:
    if refusal := engine.renderer.image_refusal:
        raise InputError(f"{name}: has an image, and {refusal}")
    image = Image.of(chunk.data, f"{name}: an image")
    with TOKENIZING:
        tokens = engine.renderer.image_tokens(image)
    if chunk.expected_tokens not in (None, len(tokens)):
        raise InputError(
            f"{name}: an image of {image.width} x {image.height} has {len(tokens)} tokens here, and its "
            f"expected_tokens is {chunk.expected_tokens}. Resize it, or start the server with the client's bounds, "
            "as in model.image_kwargs.max_pixels=16777216"
        )
    return tokens


def _image_bytes(images: Iterable[ImageSpan]) -> int:
    return sum(len(span.image.content) for span in images)


def _datum(message: pb.Datum, loss_fn: str, engine: Engine) -> Datum:
    """Tinker's target i follows its token i. A Datum's is at its token i, so it gets one more token at its end."""
    if message.head_loss_fn_inputs:
        raise InputError("head_loss_fn_inputs: extra heads are not supported")
    tokens = read_tokens(map(_chunk, message.model_input), engine, "model_input")
    names, length = LOSSES[loss_fn].inputs, len(tokens)
    if unknown := {*message.loss_fn_inputs} - {"target_tokens", *names}:
        raise InputError(
            f"loss_fn_inputs: {loss_fn} takes target_tokens, {', '.join(names)}, and not {min(unknown)[:80]!r}"
        )
    arrays = {key: _array(tensor, length, f"loss_fn_inputs.{key}") for key, tensor in message.loss_fn_inputs.items()}
    if loss_fn == "gspo" and "advantages" in arrays:
        arrays.setdefault("sequence_ratio_mask", arrays["advantages"] != 0)
    if missing := {"target_tokens", *names} - arrays.keys():
        raise InputError(f"loss_fn_inputs: {loss_fn} needs {min(missing)}")
    targets = arrays.pop("target_tokens")
    if targets.dtype.kind != "i" or (targets.ndim > 1 and loss_fn != "cross_entropy"):
        raise InputError("loss_fn_inputs.target_tokens: give token ids; only cross_entropy takes several at a position")
    check_vocabulary(targets, engine.vocabulary, "loss_fn_inputs.target_tokens")
    for key, values in arrays.items():
        if values.shape != targets.shape or not np.isfinite(values).all():
            raise InputError(f"loss_fn_inputs.{key}: give a finite number for each of target_tokens")
    inputs = {names[key]: values for key, values in arrays.items()}
    if loss_fn == "stable_reinforce":
        inputs["mask"] = _sampled_positions(message, arrays["advantages"])
    targets = np.concatenate([targets[:1], targets])
    return Datum(tokens + [0], np.ones(targets.shape, np.float32), inputs, targets=targets)  # noqa: RUF005


def _chunk(message: pb.Chunk) -> Chunk:
    kind = message.WhichOneof("chunk") or "unknown"
    if kind == "image" and message.image.HasField("override_dimensions"):
        raise InputError("model_input: override_dimensions is not supported; resize the image")
    expected = message.image.expected_tokens if message.image.HasField("expected_tokens") else None
    tokens = _numbers(message.encoded_text.tokens, np.int32, "model_input").tolist()
    return Chunk.model_construct(type=kind, tokens=tokens, data=message.image.data, expected_tokens=expected)


def _array(tensor: pb.Tensor, length: int, name: str) -> NDArray[Any]:
    shape = tuple(tensor.shape) or (length,)
    if shape[0] != length or len(shape) > 2 or not 0 < math.prod(shape[1:]) <= MAX_TOP_K:
        raise InputError(f"{name}: must be [{length}] as model_input is, or [{length}, K] for K up to {MAX_TOP_K}")
    if (dtype := DTYPES.get(tensor.dtype)) is None:
        raise InputError(f"{name}: must be float32 or int64")
    if not tensor.HasField("sparse_csr"):
        if len(values := _numbers(tensor.dense, dtype, name)) != math.prod(shape):
            raise InputError(f"{name}: has {len(values)} numbers, and needs {math.prod(shape)}")
        return values.reshape(shape)
    csr, dense = tensor.sparse_csr, np.zeros(shape, dtype)
    values = _numbers(csr.values, dtype, name)
    starts, columns = (_numbers(each, np.int64, name) for each in (csr.crow_indices, csr.col_indices))
    has_rows = len(starts) == length + 1 and starts[0] == 0 and (starts[:-1] <= starts[1:]).all()
    has_columns = dense.ndim == 2 and ((columns >= 0) & (columns < shape[-1])).all()
    if not (has_rows and has_columns and starts[-1] == len(columns) == len(values)):
        raise InputError(f"{name}: its sparse indices do not fit its shape and its values")
    dense[np.repeat(np.arange(length), np.diff(starts)), columns] = values
    return dense


def _numbers(content: bytes, dtype: Any, name: str) -> NDArray[Any]:
    if len(content) % np.dtype(dtype).itemsize:
        raise InputError(f"{name}: its bytes are not whole {np.dtype(dtype)} numbers")
    return np.frombuffer(content, dtype)


def _sampled_positions(message: pb.Datum, advantages: NDArray[Any]) -> NDArray[np.bool_]:
    spans = message.loss_fn_input_spans
    lengths = [span.sampled_tokens.length or span.prompt_tokens.length for span in spans]
    if sum(lengths) != len(advantages) or min(lengths) < 0:
        raise InputError("loss_fn_input_spans: stable_reinforce needs a span for each position; see with_provenance")
    is_sampled = np.repeat([span.HasField("sampled_tokens") for span in spans], lengths)
    if advantages[~is_sampled].any():
        raise InputError("loss_fn_inputs.advantages: stable_reinforce takes them only on sampled tokens")
    return is_sampled
