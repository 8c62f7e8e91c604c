"""A step with an image in every prompt, beside TRL's GRPOTrainer. Both keep the tower frozen."""

import argparse
import json
import random
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import PIL.Image

from benchmarks.contenders import Report, run_megatron_rl, run_trl
from benchmarks.speed import SECONDS, describe_arithmetic, row
from benchmarks.turns import Contender, take_turns
from benchmarks.workload import Workload, spread
from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.runtime.device import current_device, describe

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROCESSOR = {"do_image_splitting": False}
QUESTION = "Describe this picture in detail."


@dataclass(frozen=True)
class ImageWorkload(Workload):
    """No image comes twice, so no step finds features that an earlier one kept."""

    folder: Path = Path()

    def paths(self) -> list[str]:
        return [str(self.folder / f"{n}.png") for n in range(self.steps * self.prompts_per_step)]

    def conversations(self) -> list[list[dict[str, Any]]]:
        text = {"type": "text", "text": QUESTION}
        parts = ([{"type": "image", "path": path}, text] for path in self.paths())
        return [[{"role": "user", "content": content}] for content in parts]


def run_trl_on_images(work: ImageWorkload, report: Report, micro_batch: int) -> None:
    from transformers import AutoProcessor

    def freeze_tower(model: Any) -> None:
        model.model.vision_model.requires_grad_(False)
        model.model.connector.requires_grad_(False)

    processor = AutoProcessor.from_pretrained(work.model, padding_side="left", **PROCESSOR)
    images = list(map(PIL.Image.open, work.paths()))
    rows = {"prompt": [[{"role": "user", "content": QUESTION}]] * len(images), "image": images}
    run_trl(work, report, micro_batch, rows=rows, processor=processor, change_model=freeze_tower)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="measured, after the warm-up")
    parser.add_argument("--trl-micro-batch", type=int, default=8)
    args, rng = parser.parse_args(), random.Random(0)
    silence_libraries()
    with tempfile.TemporaryDirectory() as folder:
        work = ImageWorkload(MODEL, None, steps=args.steps + 2, folder=Path(folder))
        for path in work.paths():
            PIL.Image.frombytes("RGB", (4, 3), rng.randbytes(36)).resize((640, 480)).save(path)
        flags = ["--processor-kwargs", json.dumps(PROCESSOR)]
        ours = Contender(partial(run_megatron_rl, extra_flags=flags), work)
        trl = Contender(partial(run_trl_on_images, micro_batch=args.trl_micro_batch), work)
        take_turns([ours, trl], args.steps)
    print(f"On {describe(current_device())}, {describe_arithmetic()}; median (range)\n")
    print("| Work | megatron_rl | Peer | Gain |\n|---|---|---|---|")
    print(row("The step", ours, trl, SECONDS, f"TRL at micro-batch {args.trl_micro_batch}"))
    print(f"| Its peak memory | {ours.peak_gb:.1f} GB | {trl.peak_gb:.1f} GB | |")
    tokens = [spread(list(map(sum, one.measured("lengths"))), 0) for one in (ours, trl)]
    print(f"| Tokens sampled | {tokens[0]} | {tokens[1]} | |")


if __name__ == "__main__":
    main()
