"""The failures that are reported as a message, without a traceback."""

import signal


class InputError(ValueError):
    """Input that is refused. The message names the cause and the mend."""


class NeverReadError(InputError):
    """A file that is sound, perhaps, but that this release must not interpret."""


def refuse_newer(subject: object, version: int, newest: int) -> None:
    """Refuses what a later release has stored."""
    if version > newest:
        raise NeverReadError(
            f"{subject} has format version {version}, and this release reads up to {newest}; "
            "upgrade megatron-rl"
        )


class RunError(RuntimeError):
    """A check failed or the run cannot go on, for a cause that the message explains."""


class Unscorable(Exception):
    """What a reward, tool, environment or agent raises when a fault is not the model's.

    The sample is then left out of training. Any other exception counts against it.
    """


class DivergedError(RunError):
    """The gradient or the weights are not finite."""


class Stopped(BaseException):
    """A signal has ended the run. As with KeyboardInterrupt, `except Exception` lets it pass."""

    def __init__(self, number: int, rank: int = 0) -> None:
        super().__init__(f"rank {rank} got {signal.Signals(number).name}")
        self.number = number


class OnEveryRank(Exception):
    """Marks a failure that all ranks of a role raise together, so that they can still save."""


class SharedInputError(InputError, OnEveryRank):
    pass


class SharedRunError(RunError, OnEveryRank):
    pass
