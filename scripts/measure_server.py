"""Measures what `lorafit server` adds to a training step: the SDK on loopback, against an Engine in this process.

usage: $(scripts/cookbook_env.sh) -m scripts.measure_server [OPTION]... [KEY=VALUE]...

Both train the same adapter on the same tokens, by the same plan, and take turns. Both hold the model at once.
The server must score prompts too, which `--prompt` shows the cost of: the Engine then skips that share of each row.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

import numpy as np
import tinker

import lorafit
from lorafit.server.settings import server_plan
from tests.server.launch import Server

RANK, LR, WARM_UP = 32, 1e-4, 1
ADAM = tinker.AdamParams(learning_rate=LR, eps=1e-8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--prompt", type=float, default=0)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_intermixed_args()
    weights = (np.arange(args.length) >= args.prompt * args.length).astype(np.float32)

    with tempfile.TemporaryDirectory() as scratch:
        _, plan = server_plan(args.model, args.settings, Path(scratch, "engine"), None)
        server = Server(args.model, Path(scratch, "server"), *args.settings, command=(sys.executable, "-m", "lorafit"))
        with server, server.as_default(), tinker.ServiceClient() as service, lorafit.Engine(plan) as engine:
            client = service.create_lora_training_client(args.model, rank=RANK, seed=0).result()
            optimizer = {"betas": (ADAM.beta1, ADAM.beta2), "eps": ADAM.eps}
            adapter = engine.adapter(rank=RANK, target_modules=["all-linear", "lm_head"], seed=0, optimizer=optimizer)

            def direct(rows: np.ndarray) -> float:
                adapter.forward_backward([lorafit.Datum(row, weights) for row in rows])
                return adapter.step(LR, clip=None).loss

            def served(rows: np.ndarray) -> float:
                inputs = [(row[:-1].tolist(), {"target_tokens": row[1:], "weights": weights[1:]}) for row in rows]
                data = [tinker.Datum(tinker.ModelInput.from_ints(tokens), each) for tokens, each in inputs]
                output = client.forward_backward(data, "cross_entropy")
                client.optim_step(ADAM).result()
                return output.result().metrics["loss:sum"]

            seconds, random = {direct: [], served: []}, np.random.default_rng(0)
            for step in range(WARM_UP + args.steps):
                rows, losses = random.integers(engine.vocabulary, size=(args.rows, args.length)), []
                for way in (direct, served) if step % 2 else (served, direct):
                    start = time.perf_counter()
                    losses.append(way(rows))
                    seconds[way].append(time.perf_counter() - start)
                np.testing.assert_allclose(*losses, rtol=1e-2)

    ours, theirs = (np.array(seconds[way][WARM_UP:]) for way in (direct, served))
    print(f"{args.steps} steps of {args.rows} x {args.length} tokens, as medians")
    print(f"Engine {median(ours):.3f} s, server {median(theirs):.3f} s")
    for name, added in [("ms", 1000 * (theirs - ours)), ("%", 100 * (theirs / ours - 1))]:
        low, middle, high = quantiles(added, n=4)
        print(f"The server adds {middle:+.1f} {name} (quartiles {low:+.1f} and {high:+.1f})")


if __name__ == "__main__":
    main()
