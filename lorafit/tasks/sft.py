"""Supervised fine-tuning: make each row's replies likelier."""

from itertools import batched

import lorafit
from lorafit import Datum, Policy, Run, Scores

EVAL_BATCH = 256


def train(run: Run) -> None:
    while run.continues():
        if run.evaluation_is_due:
            run.record_evaluation(evaluate(run, run.adapter))
            continue
        examples = run.take_rows()
        # The loss is a weighted sum, so these weights make it the mean over all the step's target tokens.
        targets = sum(example.target_count for example in examples)
        data = [Datum(example.tokens, example.is_target / targets, images=example.images) for example in examples]
        run.adapter.forward_backward(data, "cross_entropy")
        run.take_step(tokens=sum(map(len, data)))


def evaluate(run: Run, policy: Policy) -> Scores:
    """The validation loss: the mean over all the target tokens of the held-out rows."""
    losses, targets = [], []
    for examples in batched(run.held_out, EVAL_BATCH):
        for logprobs in policy.logprobs(examples):
            losses.append(-logprobs.double().sum().item())
            targets.append(len(logprobs))
    return Scores({"loss": losses}, weights={"loss": targets})


if __name__ == "__main__":
    lorafit.main(train, "sft")
