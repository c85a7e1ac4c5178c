"""The Sampler that a `serving()` block gives."""

from collections.abc import Sequence
from concurrent.futures import Future, as_completed
from dataclasses import replace

from lorafit.data.chat.renderer import Renderer
from lorafit.data.datum import Datum, check_vocabulary, token_ids
from lorafit.data.tokens import Tokens, images_in
from lorafit.engine.arguments import check_count, check_images, check_number
from lorafit.engine.dispatch import Block, Dispatcher
from lorafit.errors import InputError
from lorafit.plan.plan import Plan
from lorafit.sampling.protocol import MOST_TOP_LOGPROBS, Answer, Completion, Request


class Sampler:
    """Serves an adapter as it was at the start of the block, or at the last `update`.

    Any thread may submit to it. Call `update` and `pause` from the thread that calls the engine.
    """

    def __init__(self, dispatcher: Dispatcher, block: Block, plan: Plan, vocabulary: int, renderer: Renderer) -> None:
        self.engines = dispatcher.engines  # copies of the model
        self._dispatcher, self._block = dispatcher, block
        self._max_length, self._vocabulary, self._renderer = plan.settings.data.max_length, vocabulary, renderer
        self._has_one_node = plan.nodes == 1

    @property
    def version(self) -> str:
        """Names the weights that it serves."""
        return self._block.version

    @property
    def busy_seconds(self) -> float:
        """For how long an engine has had requests of this block to work on, as a mean over the engines."""
        return self._dispatcher.busy_seconds(self._block)

    def update(self) -> None:
        """Take the adapter's weights as they are now. Requests that are under way keep their tokens, and go on."""
        if self._block not in self._dispatcher.blocks:
            raise InputError("update: the sampler serves only inside its `with adapter.serving()` block.")
        self._dispatcher.update(self._block)

    def pause(self) -> None:
        """Hold the requests until the next `update`. Once no block is served, the trainer has its GPUs back."""
        self._dispatcher.pause(self._block).result()

    def submit(self, request: Request) -> Answer:
        """Returns a future at once. Requests that are under way together share the sampler's batches."""
        return self.submit_all([request])[0]

    def submit_all(self, requests: Sequence[Request]) -> list[Answer]:
        """Submits several requests. They arrive together, so how they are batched does not depend on timing."""
        return self._dispatcher.submit(self._block, [self._checked(request) for request in requests])

    def sample(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """Returns each request's completions, once all are ready. The first failure is raised at once."""
        return gather(self.submit_all(requests))

    def _checked(self, request: Request) -> Request:
        if not isinstance(request, Request):
            raise InputError(f"request: give a lorafit.Request, not a {type(request).__name__}")
        tokens = token_ids(request.tokens, "prompt")
        check_vocabulary(tokens, self._vocabulary, "prompt")
        if images := images_in(request.tokens):
            check_images([Datum(request.tokens)], self._renderer.vision)
        count, limit = check_count("n", request.count), check_count("max_tokens", request.max_tokens)
        if len(tokens) + limit > self._max_length:
            raise InputError(
                f"max_tokens: {limit} after a prompt of {len(tokens)} is over the engine's max_length, "
                f"{self._max_length}"
            )
        stop = tuple(request.stop) if isinstance(request.stop, list | tuple | set) else (request.stop,)
        if not all(isinstance(text, str) and text for text in stop):
            raise InputError("stop: give strings, none of them empty")
        if stop and self._renderer.tokenizer is None:
            raise InputError("stop: the model has no tokenizer, so its completions have no text to search")
        if (top_p := check_number("top_p", request.top_p)) > 1:
            raise InputError(f"top_p: give a number above 0 and at most 1, not {request.top_p!r}")
        if (top := check_count("top_logprobs", request.top_logprobs, least=0)) > MOST_TOP_LOGPROBS:
            raise InputError(f"top_logprobs: give at most {MOST_TOP_LOGPROBS}, not {top}")
        if request.engine not in (None, *range(self.engines)):
            raise InputError(f"engine: give None, or a number below {self.engines}, not {request.engine!r}")
        stop_ids = self._renderer.prompting.stop_ids if request.stop_ids is None else request.stop_ids
        return Request(
            Tokens(tokens, [replace(span, image=span.image.to_send(self._has_one_node)) for span in images]),
            count,
            limit,
            check_count("seed", request.seed, least=0),
            check_number("temperature", request.temperature, or_zero=True),
            stop,
            top_p,
            min(check_count("top_k", request.top_k, least=0), self._vocabulary),
            [check_count("stop_ids", token, least=0) for token in stop_ids],
            min(top, self._vocabulary),
            None if request.engine is None else int(request.engine),
        )


def gather[T](futures: Sequence[Future[T]]) -> list[T]:
    """Return the results in order. The first error is raised as soon as it happens."""
    for future in as_completed(futures):
        future.result()
    return [future.result() for future in futures]
