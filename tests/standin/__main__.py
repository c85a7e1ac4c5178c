"""Run training steps on the stand-in, and print what a GPU would be asked to do. Exits 1 on a fault.

python -m tests.standin Qwen3-8B
python -m tests.standin qwen3_moe parallel.expert=2 train.compile=false --ranks 2 --card A100 --batches gsm8k 90+200,35
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

from tests.standin import batches, host, roofline
from tests.standin.case import CARDS, Case


def parse():
    parser = argparse.ArgumentParser(
        "python -m tests.standin", None, __doc__, batches.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a folder of tests/shapes or elsewhere, or a model_type for a tiny model")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="recipe keys")
    parser.add_argument("--layers", type=int, default=2, help="cut the model down to this many")
    parser.add_argument("--card", choices=CARDS, default="H100")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0, help="the one to run")
    parser.add_argument("--batches", nargs="+", default=["4096", "4096"], help="one for each step; see below")
    parser.add_argument("--waits", type=int, default=1, help="allowed in a step")
    parser.add_argument("--compiles-fla", action="store_true", help="compile fla-core's kernels too, which is slow")
    parser.add_argument("--all", action="store_true", help="list the last step's launches in order, not a layer's")
    return parser.parse_intermixed_args()


def show_steps(outcome):
    for step in outcome.steps:
        print(f"batch {step.batch}: {step.tokens} tokens, {len(step.launches)} launches, {step.graphs} new graphs")
        for title, names in {"wait": step.waits, "collective": step.collectives}.items():
            for name, count in Counter(names).items():
                print(f"  {title}: {count} x {name}")
    for part, (estimate, measured) in outcome.memory().items() if outcome.steps else ():
        print(f"memory {part}: {measured / 2**20:,.0f} MiB, and the plan allows {estimate / 2**20:,.0f}")
    print(f"{len(outcome.triton_kernels)} Triton kernels compiled for {outcome.case.card}")


def show_launches(outcome, everything):
    added, names = Counter(outcome.deeper.launches) - Counter(outcome.steps[-1].launches), outcome.layer_launches()
    launches = {launch: count for launch, count in added.items() if launch.name in names}
    for launch, count in [(x, 1) for x in outcome.steps[-1].launches] if everything else launches.items():
        shapes = " ".join("x".join(map(str, shape)) for shape in launch.shapes)
        print(f"{count:3} x {roofline.cost(launch)[1] * 1e6:7.1f} us  {launch.name[:70]}  {shapes[:70]}")
    print(f"{outcome.layer_launches().total()} launches a layer")


def show_roofline(outcome):
    file = Path(__file__).parent.parent / "shapes" / outcome.case.model / "config.json"
    if file.exists():
        fields = json.loads(file.read_text())
        layers = fields.get("text_config", fields)["num_hidden_layers"]
        seconds = roofline.seconds_by_kind(outcome, layers)
        print(
            f"Modelled for {layers} layers on an H200:", ", ".join(f"{k} {s * 1e3:.1f} ms" for k, s in seconds.items())
        )
        print(f"{roofline.share_of_floor(outcome, layers):.1%} of the floor")


def main(args):
    names = "layers", "card", "ranks", "rank", "batches", "waits", "compiles_fla"
    options = {name: getattr(args, name) for name in names}
    case = Case(args.model, " ".join(args.settings), layer_launches=sys.maxsize, **options)
    with host.hosts() as pool:
        outcome = pool.submit(host.run, case).result()
    show_steps(outcome)
    if outcome.deeper:
        show_launches(outcome, args.all)
        show_roofline(outcome)
    sys.exit("\n".join(outcome.faults()) or 0)


if __name__ == "__main__":
    main(parse())
