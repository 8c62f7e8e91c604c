"""Accepts a run's settings, or refuses them with all their problems in one list."""

from megatron_rl.config import Config
from megatron_rl.config.checks import check_for_training
from megatron_rl.util.problems import Problems


def accept(config: Config, problems: Problems) -> tuple[Config, list[str]]:
    """`problems` are those found in reading the flags. Returns the config and start-up's notes.

    If the flags are sound, the job's ranks go on to check the model together. If not, the run
    is lost anyway, so this process checks it alone, and one round of edits can mend everything.
    """
    config, notes = check_for_training(config, problems)
    if config.model.hf_checkpoint:  # These imports take seconds, which --help must not pay.
        from megatron_rl.planning.planner import check_alone
        from megatron_rl.runtime.job import problem_with_roles, world_size

        if problems or problem_with_roles(config.placement.rollout_num_gpus or 0, world_size()):
            check_alone(config, world_size(), problems)
    problems.refuse(config.origin.spellings)
    return config, notes
