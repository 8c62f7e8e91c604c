"""A run of three tasks that differ in their rewards, limits and tools."""

import yaml

from tests.support.paths import FIXTURES
from tests.support.rows import write_rows

CODE = FIXTURES / "episodes.py"
WEIGHTS = {"words": 3, "tools": 2, "agent": 1}
STEPS, GROUPS = 4, 4
PARTIAL = ["--partial-rollout", "--partial-rollout-slice-len=2", "--over-sampling-batch-size=7"]
LENGTH = """
def is_odd(completions, **_):
    return [len(text) % 2 for text in completions]
"""


def three_tasks(talker, tmp_path):
    """Returns a function from changes of the tasks' settings to the run's flags."""

    def rows(name, count):
        return str(
            write_rows(
                tmp_path / f"{name}.jsonl",
                [{"prompt": f"{name} {n}", "label": "x"} for n in range(count)],
            )
        )

    (tmp_path / "rewards.py").write_text(LENGTH)

    def flags(**changes):
        tasks = {
            "words": {
                "prompt-data": rows("words", 3),
                "custom-rm-path": f"{tmp_path}/rewards.py:is_odd",
                "rollout-max-response-len": 3,
                "system-prompt": "Be brief.",
                "eval-prompt-data": {"said": rows("said", 2)},
            },
            "tools": {
                "prompt-data": rows("tools", 2),
                "rm-type": "exact",
                "tools": f"{CODE}:TOOLS",
                "eval-prompt-data": {"called": rows("called", 1)},
                "n-samples-per-eval-prompt": 2,
                "skip-eval-before-train": True,
            },
            "agent": {
                "prompt-data": rows("agent", 5),
                "custom-agent-function-path": f"{CODE}:forking",
                "rollout-max-response-len": 8,
                "curriculum-max-reward": None,
            },
        }
        tasks = {n: own | {"weight": WEIGHTS[n]} | changes.get(n, {}) for n, own in tasks.items()}
        (tmp_path / "tasks.yaml").write_text(yaml.safe_dump({"tasks": tasks}))
        return [
            *("--config", tmp_path / "tasks.yaml", "--hf-checkpoint", talker("example")),
            *("--train-iters", STEPS, "--grpo-prompts-per-step", GROUPS, "--grpo-group-size=3"),
            *("--max-turns=3", "--rollout-max-response-len=12", "--overlong-buffer-len=2"),
            *("--curriculum-min-reward=0", "--curriculum-max-reward=0.6"),
            *("--lr=1e-3", "--adam-eps=1e-4", "--fp32"),
        ]

    return flags
