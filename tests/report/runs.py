"""Small run folders, and the data that a page holds."""

import json
import random
import re

import yaml

from megatron_rl.cli import main

PROMPT = [{"role": "user", "content": "What is 2 + 3?"}]


def sample(step, index=0, **fields):
    return {
        "step": step,
        "version": 1,
        "group": step,
        "index": index,
        "prompt": PROMPT,
        "label": 5,
        "response": f"response {index} of step {step}",
        "reward": 1.0,
        "advantage": 0.5,
        "finish_reason": "stop",
        "response_tokens": 7,
        "conversations": None,
        "failure": None,
    } | fields


def warning(step, kind="truncation", message="Most responses are cut off."):
    return {"step": step, "version": 1, "kind": kind, "message": message}


def step_metrics(step):
    if step == 0:
        return {"step": 0, "eval/sums/reward/mean@1": 0.25, "time/eval": 9.0}
    return {
        "step": step,
        "rollout/reward/mean": step / 10,
        "rollout/response_length/mean": 20,
        "rollout/truncated_ratio": 0.5,
        "actor/loss": 0.0,
        "actor/grad_norm": 2.0,
        "time/step": 10.0,
        "time/rollout": 6.0,
        "time/train": 3.0,
        "time/eval": 0.0,
    }


def write_run(folder, settings=None, **files):
    """`files` are the records of `metrics`, `samples` and `warnings`."""
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(settings or {"lr": 0.1}, sort_keys=False))
    for name, records in ({"metrics": map(step_metrics, range(4))} | files).items():
        lines = [json.dumps(record, ensure_ascii=False) + "\n" for record in records]
        (folder / f"{name}.jsonl").write_bytes("".join(lines).encode(errors="backslashreplace"))
    return folder


def write_report(folder, *arguments):
    """Writes the page beside the first run's folder."""
    page = folder.parent / "report.html"
    assert main(["report", *map(str, [folder, *arguments, "-o", page])]) == 0
    return page


def data_of(page):
    return json.loads(re.search(rb'id="data">(.*?)</script>', page.read_bytes())[1].decode())


def curve_of(data, key):
    return next(chart for chart in data["charts"] if chart["key"] == key)["curves"][0]


def write_status(folder, state, step=3, steps=10, message=""):
    status = {"version": 1, "state": state, "step": step, "steps": steps, "message": message}
    (folder / "status.json").write_text(json.dumps(status))
    return folder


def write_long_run(folder, odd_norms, steps=10_000, level=0.5):
    """A noisy run, with more samples than a page holds. `odd_norms` are gradient norms by step."""
    rng = random.Random(level)
    metrics = [
        {
            "step": step,
            "rollout/reward/mean": rng.gauss(level, 0.02),
            "actor/grad_norm": odd_norms.get(step, rng.gauss(1, 0.1)),
        }
        for step in range(1, steps + 1)
    ]
    samples = [
        sample(step, response=f"step {step} of {folder.name} {'x' * 1000}")
        for step in range(1, steps + 1)
    ]
    return write_run(folder, metrics=metrics, samples=samples)
