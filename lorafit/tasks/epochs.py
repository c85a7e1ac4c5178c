"""The loop of a task whose rows are all known at the start."""

from collections.abc import Callable

from lorafit.data.dataset import Order
from lorafit.data.datum import Datum
from lorafit.engine.adapter import Adapter
from lorafit.tasks.run import Metrics, Run


def train_in_order(
    run: Run,
    adapter: Adapter,
    order: Order,
    make_batch: Callable[[list[int]], list[Datum]],
    forward_backward: Callable[[list[Datum]], Metrics],
    evaluate: Callable[[], None],
) -> None:
    """`make_batch` gets the indices of a step's rows. `forward_backward` returns any metrics that its loss does not."""
    train, position = run.config.train, run.progress.get("position", 0)
    end = position + (train.steps - run.step) * train.batch_size if train.steps else train.epochs * order.size
    starts = range(position, end, train.batch_size)
    batches = (make_batch(order.indices(start, min(train.batch_size, end - start))) for start in starts)

    with run.training(adapter, run.step + len(starts)):
        batch = next(batches, [])
        while run.continues():
            if run.evaluation_is_due:
                evaluate()
                continue
            metrics = forward_backward(batch)
            position, tokens = min(position + train.batch_size, end), sum(map(len, batch))
            batch = next(batches, [])  # while the ranks work
            run.take_step(tokens, {"position": position}, metrics)
