"""The files that a run logs to, which the report and the audit read."""

from typing import Literal

CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
SAMPLES_FILE = "samples.jsonl"
WARNINGS_FILE = "warnings.jsonl"
LINE_VERSION = 1  # Of a line of the last two.
THUMBNAILS = "thumbnails"  # A key of a sample's line: JPEGs in base64, by their images' digests.

# One object: `version`, `state`, `step` (the last finished one), `steps` (the run's length) and
# `message`. A run that was killed outright leaves the state "running" behind.
STATUS_FILE = "status.json"
STATUS_VERSION = 1
State = Literal["running", "finished", "stopped", "diverged", "failed"]
