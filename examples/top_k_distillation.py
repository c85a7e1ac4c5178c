"""Top-k distillation: `python examples/top_k_distillation.py [STUDENT] [TEACHER] [OUTPUT]`.

The student writes answers. At each of their tokens the teacher names its K likeliest, and the student learns that
distribution. So a position teaches K numbers, where `lorafit distill` teaches one.
"""

import sys

import numpy as np

import lorafit

STUDENT = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-360M-Instruct"
OUTPUT = sys.argv[3] if len(sys.argv) > 3 else "runs/top-k"
QUESTIONS = [f"What is {a} + {b}?" for a in range(2, 10) for b in range(2, 7)]
HELD_OUT, BATCH_SIZE, K = 8, 4, 20


def answered(student, questions):
    """The student's own answers, with weight 1 on each of their tokens."""
    prompts = [student.prompt([{"role": "user", "content": question}]) for question in questions]
    answers = [group[0].tokens for group in student.sample(prompts, max_tokens=10)]
    return [lorafit.Datum(p + a, [0] * len(p) + [1] * len(a)) for p, a in zip(prompts, answers, strict=True)]


def taught(teacher, data):
    """The same tokens, with the teacher's top K as each position's targets, and their probabilities as weights."""
    positions, result = sum(datum.target_count for datum in data), []
    for datum, (tokens, logprobs) in zip(data, teacher.top_logprobs(data, k=K), strict=True):
        targets, weights = np.zeros((len(datum), K), int), np.zeros((len(datum), K))
        targets[datum.is_target] = tokens.numpy()
        weights[datum.is_target] = logprobs.softmax(dim=1).numpy() / positions
        result.append(lorafit.Datum(datum.tokens, weights, targets=targets, images=datum.images))
    return result


def divergence(student, data):
    """The mean KL divergence from the teacher's top K to the student."""
    teachers = np.concatenate([datum.weights[datum.is_target] for datum in data])
    students = np.concatenate(student.logprobs(data))
    return (teachers * (np.log(teachers / teachers.sum(axis=1, keepdims=True)) - students)).sum()


with lorafit.Engine(STUDENT, teacher=TEACHER, max_length=128, max_rank=8, rollout={"engine": "transformers"}) as engine:
    student = engine.adapter(rank=8, target_modules=["all-linear", "lm_head"])
    questions = np.random.default_rng(0).permutation(QUESTIONS).tolist()
    held_out = taught(engine.teacher, answered(student, questions[:HELD_OUT]))
    print(f"held-out KL before: {divergence(student, held_out):.3f}")

    for start in range(HELD_OUT, len(questions), BATCH_SIZE):
        data = taught(engine.teacher, answered(student, questions[start : start + BATCH_SIZE]))
        student.forward_backward(data, "cross_entropy")
        print(f"step {student.steps + 1}: loss {student.step(lr=1e-3).loss:.3f}")

    print(f"held-out KL after: {divergence(student, held_out):.3f}")
    print("The adapter is in", student.export(OUTPUT))
