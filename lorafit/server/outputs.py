"""The two results that go to the SDK as protobufs."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tinker.proto import tinker_public_pb2 as pb

from lorafit.server.sampling import Sample

EMPTY_LOGPROB = -99999.0  # with the token 0, it marks a cell of a top-k matrix that holds nothing


def pass_output(logprobs: Sequence[NDArray[np.float32]], metrics: dict[str, float]) -> bytes:
    output = pb.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics=metrics)
    for trailing, alike in groupby(logprobs, key=lambda values: values.shape[1:]):
        arrays = [values.tobytes() for values in alike]
        offsets = np.cumsum([0, *map(len, arrays)], dtype=np.int64).tobytes()
        field = pb.BatchedTensor(
            data=b"".join(arrays), offsets=offsets, dtype=pb.DTYPE_FLOAT32, trailing_shape=trailing
        )
        output.loss_fn_outputs.add(fields={"logprobs": field}, num_datums=len(arrays))
    return output.SerializeToString()


def sample_output(sample: Sample) -> bytes:
    output, length = pb.SampleResponse(), len(sample.prompt)
    for completion in sample.completions:
        sequence = output.sequences.add(
            stop_reason=pb.STOP_REASON_LENGTH if completion.truncated else pb.STOP_REASON_STOP,
            tokens=np.array(completion.tokens, np.int32).tobytes(),
            logprobs=np.array(completion.logprobs, np.float32).tobytes(),
        )
        if k := sample.requests[0].top_logprobs:
            rows = [[*row, *[(0, EMPTY_LOGPROB)] * (k - len(row))] for row in completion.top_logprobs]
            tokens, logprobs = np.array(rows).transpose(2, 0, 1)
            sequence.topk_sampled_logprobs.CopyFrom(_top_k(tokens, logprobs, len(rows)))
    if sample.wants_logprobs:
        output.prompt_logprobs = _at_the_end(sample.prompt_logprobs, length, np.nan, np.float32)
    if sample.top_k:
        nothing = np.empty((0, sample.top_k))  # a prompt of one token has nothing to score
        tokens, logprobs = sample.prompt_top or (nothing, nothing)
        output.topk_prompt_logprobs.CopyFrom(_top_k(tokens, logprobs, length))
    return output.SerializeToString()


def _top_k(tokens: NDArray[Any], logprobs: NDArray[Any], length: int) -> pb.TopkLogprobs:
    return pb.TopkLogprobs(
        token_ids=_at_the_end(tokens, length, 0, np.int32),
        logprobs=_at_the_end(logprobs, length, EMPTY_LOGPROB, np.float32),
        k=tokens.shape[1],
        length=length,
    )


def _at_the_end(values: NDArray[Any], length: int, filler: float, dtype: Any) -> bytes:
    """A prompt's first token has no log-prob, and the client may have asked only for its last ones."""
    whole = np.full((length, *values.shape[1:]), filler, dtype)
    whole[length - len(values) :] = values
    return whole.tobytes()
