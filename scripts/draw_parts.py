"""Draw the pictures of the recipe `sft-images`, and write their rows.

    python -m scripts.draw_parts [FOLDER]

Each shows one part, whose shape decides its bin. Its colour, size and place are random, and decide nothing.
"""

import json
import math
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

BINS = {"circle": 3, "square": 1, "triangle": 4, "star": 2}
COLOURS = ("red", "green", "blue", "orange", "purple", "black", "teal", "brown")
COUNTS = {"train": 24, "test": 20}
QUESTION = "Which bin does this part go in?"
SIDE = 256


def draw(shape: str, rng: random.Random) -> Image.Image:
    picture, radius = Image.new("RGB", (SIDE, SIDE), "white"), rng.randint(50, 90)
    x, y = (rng.randint(radius + 5, SIDE - radius - 5) for _ in range(2))
    pen, colour = ImageDraw.Draw(picture), rng.choice(COLOURS)
    if shape == "circle":
        pen.circle((x, y), radius, colour)
    elif shape == "star":
        corners = [(radius * (0.4 if n % 2 else 1), n * math.pi / 5) for n in range(10)]
        pen.polygon([(x + far * math.sin(angle), y - far * math.cos(angle)) for far, angle in corners], colour)
    else:
        pen.regular_polygon((x, y, radius), 4 if shape == "square" else 3, fill=colour)
    return picture


def main(folder: Path) -> None:
    rng = random.Random(0)
    for split, count in COUNTS.items():
        (folder / split).mkdir(parents=True, exist_ok=True)
        rows = []
        for number, shape in enumerate([*BINS] * (count // len(BINS))):
            draw(shape, rng).save(folder / split / f"{number:02}.png", optimize=True)
            answer = f"A {shape}: bin {BINS[shape]}."
            rows.append(json.dumps({"file_name": f"{number:02}.png", "question": QUESTION, "answer": answer}) + "\n")
        (folder / split / "metadata.jsonl").write_text("".join(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent / "recipes/data/parts")
