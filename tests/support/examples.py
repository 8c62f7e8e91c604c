"""How hypothesis draws its examples. A function that runs on a rank needs it as a decorator."""

from hypothesis import HealthCheck, settings

SEEDED = settings(
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
