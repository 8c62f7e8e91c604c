"""Draws cards with a secret code. Every card has the same question, so only its picture tells."""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

SIZES = {"train": 96, "test": 100}
COLOURS = ("red", "green", "blue", "yellow")  # A card's code is the place of its colour here.
QUESTION = "What is the code of this card: 1, 2, 3 or 4?"
SIDE = 256


def card(colour: str, rng: random.Random) -> Image.Image:
    """One shape of that colour, of any size and anywhere."""
    image, radius = Image.new("RGB", (SIDE, SIDE), "white"), rng.randint(40, 90)
    x, y = (rng.randint(radius, SIDE - radius) for _ in range(2))
    sides, angle = rng.choice([3, 4, 5, 40]), rng.randrange(360)
    ImageDraw.Draw(image).regular_polygon((x, y, radius), sides, angle, colour)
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
            card(COLOURS[number % 4], rng).save(folder / image)
        answers = [str(number % 4 + 1) for number in range(size)]
        write(folder / f"{name}.jsonl", images, answers)
    # The held-out rows again, each with a picture drawn by chance.
    write(folder / "shuffled.jsonl", rng.sample(images, len(images)), answers)


if __name__ == "__main__":
    main()
