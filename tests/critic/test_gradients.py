"""Both of PPO's gradients equal a plain reference's, and each known fault of critics shows."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from transformers.core_model_loading import revert_weight_conversion

from megatron_rl.algorithms import critic as formulas
from megatron_rl.algorithms.columns import OLD, VALUE, WEIGHT
from megatron_rl.batch.advantages import Advantages
from megatron_rl.run import critic as in_a_step
from megatron_rl.run.critic import Critic
from megatron_rl.run.step_batches import receive_batches
from megatron_rl.run.update import train_step
from megatron_rl.runtime.ranks import Ranks
from tests.support import ppo, reference
from tests.support.backend import CP, LAYOUTS, PP, TP, gradients, open_backend
from tests.support.gradients import FULL_RECOMPUTE, MODES
from tests.support.marks import slow
from tests.support.ranks import on_ranks
from tests.support.runs import read_weights
from tests.support.steps import scattered
from tests.support.tiny import FAMILIES

pytestmark = pytest.mark.megatron

LAYOUTS = LAYOUTS | {
    "cp2": (2, [CP, 2]),
    "sp2": (2, [TP, 2, "--sequence-parallel", *FULL_RECOMPUTE, "--recompute-num-layers=1"]),
    "vpp": (2, [PP, 2, "--num-layers-per-virtual-pipeline-stage=1"]),
    "tp2_cp2": (4, [TP, 2, CP, 2]),
    "hf": (1, ["--train-backend=hf"]),
    "hf_dp2": (2, ["--train-backend=hf"]),
}
CASES = list(zip(MODES, (1, 3, 4), strict=True))


def gradients_of(actor, trainer):
    if hasattr(trainer, "topology"):
        return gradients(actor, trainer)
    found = {n.replace("value_head", "score"): m.grad.clone() for n, m in trainer._masters.items()}
    return revert_weight_conversion(trainer.model, found)


def one_step(actor, config, mode, size):
    spec, ranks = config.changed(loss_aggregation=mode).spec, actor.job.everyone
    for trainer in (actor.trainer, actor.critic):
        trainer.packing = replace(trainer.packing, max_samples=size)
    episodes, critic = ppo.episodes(), Critic(actor.critic, actor.job.role, spec)
    rewards = Advantages(list(range(len(episodes))), [one.advantage for one in episodes], {})
    samples = scattered([one.sample for one in episodes], ranks)
    step = receive_batches(samples, rewards, None, actor.trainer, spec, ranks)
    metrics, _ = critic.add_advantages(step, actor.trainer, {})
    metrics |= train_step(actor.trainer, step, spec, {}, 0) | critic.train(step, 0)
    return metrics, gradients_of(actor, actor.trainer), gradients_of(actor, actor.critic)


def steps(folder, flags, faults=(None,), cases=CASES):
    with open_backend(folder, *ppo.FLAGS, *flags) as (actor, config):
        present, found = actor.critic.scorers[OLD], []
        actor.critic.scorers[OLD] = lambda *asked: {
            name: ppo.earlier_values(values) for name, values in present(*asked).items()
        }
        for fault in faults:
            with pytest.MonkeyPatch.context() as patch:
                fault and fault(patch, actor)
                found += [one_step(actor, config, *case) for case in cases]
        return found


@pytest.fixture(scope="module")
def setting(tiny, tmp_path_factory):
    """Returns the policy's folder, the flags for the other two models, and the right gradients."""

    @cache
    def make(family, layers=None):
        folder = tiny(family, **({"num_hidden_layers": layers} if layers else {}))
        other = tiny(family, hidden_size=32)  # The critic is the smaller.
        stored = ppo.save_critic(other, tmp_path_factory.mktemp("critic") / "model")
        head = {name: own for name, own in read_weights(stored).items() if "score." in name}
        models = [reference.load(own) for own in (folder, other, other)]
        right = [ppo.gradients(*models, head, ppo.episodes(), mode) for mode in MODES]
        return folder, ["--critic-load", stored, "--ref-load", other], right

    return make


def worst_error(found, right):
    return max(map(reference.relative_error, found[1:], right))


def check(setting, family, layout, **options):
    ranks, layout_flags = LAYOUTS[layout]
    folder, flags, right = setting(family, 4 if layout == "vpp" else None)
    found = on_ranks(ranks, steps, folder, [*flags, *layout_flags], **options)
    assert max(map(worst_error, found, right)) < 1e-4
    for (metrics, *_), (_, of_critic) in zip(found, right, strict=True):
        norm = torch.cat([own.flatten() for own in of_critic.values()]).norm()
        assert metrics["critic/grad_norm"] == pytest.approx(float(norm), rel=1e-4)
        # No token of this one model happens to be decided by the clip.
        assert family == "llama_biased" or 0 < metrics["critic/value_clipfrac"] < 1


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(("llama", layout) for layout in ("dp2", "pp2", "cp2", "hf")),
        ("qwen3", "tp2"),
        ("qwen3_moe", "tp2_ep2"),
        slow("qwen3_moe", "ep2"),
        *(slow("qwen3", layout) for layout in ("sp2", "vpp", "tp2_pp2", "tp2_cp2", "hf_dp2")),
        *(slow(family, "one") for family in FAMILIES),
        *(slow(family, "hf") for family in ("qwen3_5", "gpt_oss", "deepseek_v3")),
        *(slow(family, "tp2") for family in ("qwen3_5_moe", "gpt_oss", "deepseek_v3")),
    ],
)
def test_both_gradients_equal_the_references(setting, family, layout):
    check(setting, family, layout)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.pretend(kernels=False)
def test_they_do_on_a_gpu(setting):
    check(setting, "qwen3", "tp2", device="cuda")


def wrapping(patch, owner, name, wrapper):
    own = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments: wrapper(own, *arguments))


def through_observations(patch, actor):
    masks = []

    def noting_masks(own, batch):
        for place, rows in own(batch):
            members = np.flatnonzero(batch.sample_columns["place"] == place)
            masks.append(np.concatenate([batch.records[n].trained_mask() for n in members]))
            yield place, rows

    def over_all_tokens(own, rewards, values, config):
        spread = np.zeros((2, len(masks[-1])))
        spread[:, masks[-1]] = rewards, values
        return tuple(estimate[masks[-1]] for estimate in own(*spread, config))

    wrapping(patch, in_a_step, "_in_sampled_order", noting_masks)
    wrapping(patch, in_a_step, "advantages_and_targets", over_all_tokens)


def reward_on_a_masked_token(patch, actor):
    def episodes(own, critic, batch, rewards):
        places = zip(batch.sample_columns["place"], batch.records, strict=True)
        lost = {place: 0.0 for place, record in places if not record.trained_mask()[-1]}
        return own(critic, batch, rewards | lost)

    wrapping(patch, Critic, "_episodes", episodes)


def reward_on_one_context_shard(patch, actor):
    def episodes(own, critic, batch, rewards):
        has_it = actor.trainer.topology.cp.rank == 0
        return own(critic, batch, {place: reward * has_it for place, reward in rewards.items()})

    wrapping(patch, Critic, "_episodes", episodes)


def segments_in_their_own_order(patch, actor):
    patch.setattr(in_a_step, "TURNS", "absent")


def whitening_alone(patch, actor):
    def spreads(own, critic, episodes):
        return own(replace(critic, ranks=Ranks()), episodes)

    wrapping(patch, Critic, "_over_replicas", spreads)


def temperature_divides_values(patch, actor):
    def scores(own, *arguments):
        return {VALUE: own(*arguments)[VALUE] / ppo.TEMPERATURE}

    wrapping(patch, type(actor.critic.model), "scores", scores)


def mean_of_each_micro_batch(patch, actor):
    def loss(own, self, columns):
        return own(self, columns | {WEIGHT: 1 / max(len(columns[VALUE]), 1)})

    wrapping(patch, formulas.ValueLoss, "__call__", loss)


def mask_off_by_one(patch, actor):
    def scores(own, model, hidden, scoring):
        return own(model, hidden, replace(scoring, rows=(scoring.rows + 1) % len(hidden)))

    wrapping(patch, type(actor.critic.model), "scores", scores)


@pytest.mark.parametrize(
    ("layout", "faults"),
    [
        (
            "dp2",
            [
                *(through_observations, reward_on_a_masked_token, segments_in_their_own_order),
                *(whitening_alone, temperature_divides_values, mean_of_each_micro_batch),
                mask_off_by_one,
            ],
        ),
        ("cp2", [reward_on_one_context_shard]),
    ],
)
def test_each_planted_fault_is_caught(setting, layout, faults):
    (ranks, layout_flags), (folder, flags, right) = LAYOUTS[layout], setting("llama")
    *faulty, sound = on_ranks(
        ranks, steps, folder, [*flags, *layout_flags], [*faults, None], CASES[:1]
    )
    assert worst_error(sound, right[0]) < 1e-4
    errors = {f.__name__: worst_error(one, right[0]) for f, one in zip(faults, faulty, strict=True)}
    assert min(errors.values()) > 1e-2, errors
