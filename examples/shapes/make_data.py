"""Draws cards of coloured shapes. Every card has the same question, so only its picture tells."""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

SIZES = {"train": 400, "test": 100}
COLOURS = ("red", "green", "blue", "orange", "purple", "black")
QUESTION = "Which corner is the circle in? Answer 1 for top left, 2 for top right, 3 for bottom left or 4 for bottom right."
SIDE = 256


def card(corner: int, rng: random.Random) -> Image.Image:
    """A circle in that corner, and a square or a triangle in each of the others."""
    image = Image.new("RGB", (SIDE, SIDE), "white")
    draw = ImageDraw.Draw(image)
    for place in range(4):
        radius, colour = rng.randint(28, 44), rng.choice(COLOURS)
        x, y = (SIDE // 4 * (1 + 2 * half) + rng.randint(-16, 16) for half in divmod(place, 2)[::-1])
        if place == corner:
            draw.circle((x, y), radius, colour)
        else:
            draw.regular_polygon((x, y, radius), rng.choice([3, 4]), fill=colour)
    return image


def write(path: Path, images: list[str], answers: list[str]) -> None:
    pairs = zip(images, answers, strict=True)
    rows = ({"question": QUESTION, "image": image, "answer": answer} for image, answer in pairs)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, rng = parser.parse_args().folder, random.Random(0)
    (folder / "cards").mkdir(parents=True, exist_ok=True)
    for name, size in SIZES.items():
        images = [f"cards/{name}_{number}.png" for number in range(size)]
        for number, image in enumerate(images):
            card(number % 4, rng).save(folder / image)
        answers = [str(number % 4 + 1) for number in range(size)]
        write(folder / f"{name}.jsonl", images, answers)
    # The held-out rows again, each with a picture drawn by chance.
    write(folder / "shuffled.jsonl", rng.sample(images, len(images)), answers)


if __name__ == "__main__":
    main()
