"""The files that a run logs to, which the report and the audit read."""

CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
SAMPLES_FILE = "samples.jsonl"
WARNINGS_FILE = "warnings.jsonl"
LINE_VERSION = 1  # Of a line of the last two.
