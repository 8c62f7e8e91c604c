"""Under top-p and top-k, the gradient is that of the distribution that was sampled from."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper
from transformers.core_model_loading import revert_weight_conversion

from megatron_rl import InputError
from megatron_rl.config import sections
from megatron_rl.record import KEPT_FLOOR, TOP_TOKENS, Record
from megatron_rl.replay.recording import read_part
from megatron_rl.replay.rows import from_rows
from tests.support import batches, reference
from tests.support.audits import audit
from tests.support.backend import CP, LAYOUTS, gradients, open_backend
from tests.support.checkpoints import differing_state, into, iteration
from tests.support.marks import slow
from tests.support.ranks import on_ranks
from tests.support.runs import read_metrics, refusal, train
from tests.support.steps import Experience, train_step

pytestmark = pytest.mark.megatron

LAYOUTS = LAYOUTS | {"cp2": (2, [CP, 2]), "hf": (1, ["--train-backend=hf"])}
TEMPERATURE, TOP_P, TOP_K, CAP = 0.6, 0.8, 25, 1.5
SAMPLING = [f"--rollout-temperature={TEMPERATURE}", f"--rollout-top-p={TOP_P}"]
CENTRED = ["--use-score-centering", f"--rl-importance-sampling-truncation-coef={CAP}"]


def sample_and_train(sampler, trained, flags, listed):
    """The first model samples, and the second trains on that."""
    sections._LISTED_FOR_REPLAY = listed
    flags = ["--lr=0", "--clip-grad=0", "--fp32", "--rollout-max-response-len=5", *flags]
    with open_backend(sampler, *flags) as (actor, config):
        actor.sync_weights(0)
        prompts = [replace(one, index=n) for n, one in enumerate(batches.prompts())]
        records = actor._gathered(prompts, config.train_sampling)
        experiences = [Experience(one, n - 2.5) for n, one in enumerate(records)]
        if trained != sampler:
            load_other_weights(actor, trained)
        metrics = train_step(actor.trainer, experiences, config)
        if hasattr(actor.trainer, "topology"):
            return experiences, metrics, gradients(actor)
        found = {name: master.grad for name, master in actor.trainer._masters.items()}
        return experiences, metrics, revert_weight_conversion(actor.model, found)


def load_other_weights(actor, folder):
    from megatron_rl.backends.megatron.weights.loading import load_weights
    from megatron_rl.models.source import ModelSource

    if hasattr(actor.trainer, "topology"):
        load_weights(actor.model, actor.trainer.architecture, ModelSource(folder))
    else:
        actor.model.load_state_dict(reference.load(folder).state_dict())


def plain_gradients(sampler, model, experiences, *, top_p=TOP_P, top_k=None, cap=None, head=None):
    """transformers' own filters say what was kept. With `head`, the scores are centred."""
    model.zero_grad()
    losses = []
    for one in experiences:
        sample = one.sample.sample()
        q = reference.response_distributions(sampler, sample, TEMPERATURE).detach()
        q = TopKLogitsWarper(top_k)(None, q) if top_k else q
        q = (TopPLogitsWarper(top_p)(None, q) if top_p else q).log_softmax(dim=1)
        p = reference.response_distributions(model, sample, TEMPERATURE)
        p = p.masked_fill(q.isinf(), -1e9).log_softmax(dim=1)
        weights = (p.detach() - q).exp().clamp(max=cap) if cap else torch.ones_like(p)
        scores = (weights * p).gather(1, torch.tensor(sample.response_tokens)[:, None])[:, 0]
        if head:
            scores = scores - mean_score(p, q, head, cap)
        losses.append(-one.advantage * scores)
    torch.cat(losses).mean().backward()
    return revert_weight_conversion(model, {n: p.grad.clone() for n, p in model.named_parameters()})


def mean_score(p, q, head, cap):
    """Sums over the whole vocabulary, where the generator's tail has the trainer's shape."""
    in_head = torch.zeros_like(q, dtype=torch.bool).scatter(1, q.topk(head).indices, True)
    ours, theirs = p.detach().double().exp(), q.double().exp()
    tail = ours * ~in_head
    tail *= (theirs * ~in_head).sum(1, True) / tail.sum(1, True).clamp(min=1e-30)
    modelled = torch.where(in_head, theirs, tail)
    return (torch.minimum(ours, cap * modelled).float() * p).sum(dim=1)


@pytest.fixture(scope="module")
def later(tiny, tmp_path_factory):
    """The tiny model, some steps on."""
    model, folder = reference.load(tiny("qwen3")), tmp_path_factory.mktemp("later")
    rng = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn(parameter.shape, generator=rng)
    model.save_pretrained(folder)
    return folder


def layouts(*quick):
    names = ("one", "dp2", "tp2", "pp2", "cp2", "hf")
    return [name if name in quick else slow(name) for name in names]


@pytest.mark.parametrize("layout", layouts("tp2", "hf"))
def test_the_gradient_is_of_what_was_kept_even_beyond_the_list(tiny, layout):
    (ranks, flags), folder = LAYOUTS[layout], tiny("qwen3")
    given = folder, folder, [*flags, *SAMPLING, "--grpo-iterations=2"], 7
    experiences, metrics, found = on_ranks(ranks, sample_and_train, *given)
    floors = np.concatenate([one.sample.columns[KEPT_FLOOR] for one in experiences])
    assert 0.1 < (floors < 1e9).mean() < 0.9  # Some lists are complete, and some are not.
    assert metrics["actor/rollout_logprob_diff"] < 1e-5 and TOP_P < metrics["actor/kept_mass"] < 0.9
    model = reference.load(folder)
    assert reference.relative_error(found, plain_gradients(model, model, experiences)) < 1e-4
    whole = plain_gradients(model, model, experiences, top_p=None)
    assert reference.relative_error(found, whole) > 1e-2


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([*SAMPLING, f"--rollout-top-k={TOP_K}", CENTRED[1]], {"top_k": TOP_K}),
        ([*SAMPLING, *CENTRED, "--score-centering-top-k=40"], {"head": 40}),
        ([SAMPLING[0], *CENTRED, "--score-centering-top-k=6"], {"head": 6, "top_p": None}),
    ],
    ids=["corrected", "centred", "centred_with_a_tail"],
)
@pytest.mark.parametrize("layout", layouts("cp2"))
def test_newer_weights_train_on_what_the_older_kept(tiny, later, layout, flags, options):
    (ranks, layout_flags), folder = LAYOUTS[layout], tiny("qwen3")
    given = folder, later, [*layout_flags, *flags], 64
    experiences, metrics, found = on_ranks(ranks, sample_and_train, *given)
    models = reference.load(folder), reference.load(later)
    assert metrics["actor/rollout_logprob_diff"] > 0.05
    right = plain_gradients(*models, experiences, cap=CAP, **options)
    assert reference.relative_error(found, right) < 1e-4
    other = options | ({"head": None} if "head" in options else {"top_p": None})
    assert (
        reference.relative_error(found, plain_gradients(*models, experiences, cap=CAP, **other))
        > 1e-3
    )


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.triton
def test_a_gpus_kernels_give_the_same_gradient(tiny):
    folder, (ranks, flags) = tiny("qwen3"), LAYOUTS["tp2"]
    given = folder, folder, [*flags, *SAMPLING], 7
    experiences, _, found = on_ranks(ranks, sample_and_train, *given, device="cuda")
    model = reference.load(folder)
    assert reference.relative_error(found, plain_gradients(model, model, experiences)) < 1e-4


def test_a_turn_can_follow_one_that_listed_less_or_nothing():
    bare, narrow, wide = (
        Record.of_turn([1, 2], [3], [-1.0], **({TOP_TOKENS: np.array([ids])} if ids else {}))
        for ids in (None, [3], [3, 4])
    )
    listed = bare.followed_by(narrow).followed_by(wide).columns[TOP_TOKENS].tolist()
    assert listed == [*[[-1, -1]] * 3, [3, -1], *[[-1, -1]] * 2, [3, 4]]


@pytest.mark.parametrize(
    ("columns", "problem"),
    [
        ({KEPT_FLOOR: [0.0]}, "do not fit each other"),
        ({TOP_TOKENS: [[3]], "top_log_probs": [[-1.0, -2.0]]}, "do not fit each other"),
        ({TOP_TOKENS: [[3.5]]}, "must hold token ids"),
    ],
)
def test_a_recording_with_broken_lists_is_refused(columns, problem):
    row = {"tokens": [1, 3], "response_length": 1, "reward": 0, "group_index": 0}
    row["columns"] = {name: np.array(values) for name, values in columns.items()}
    with pytest.raises(InputError, match=problem):
        from_rows([row], 0, lambda sample: None)


@pytest.mark.long
def test_a_recording_trains_as_its_run_did_and_off_is_the_whole_vocabulary(run_flags, tmp_path):
    def replay(name, source, *flags):
        given = ["--load-debug-rollout-data", tmp_path / source / "{rollout_id}.pt", *flags]
        train(*run_flags, SAMPLING[0], *given, "--save", tmp_path / name, "--train-iters=1")
        return iteration(tmp_path / name, 1)

    def differ(a, b):
        return any("layers" in key for key in differing_state(a, b))

    off = "--no-rollout-sampling-replay"
    train(*run_flags, *SAMPLING, *into(tmp_path / "on"), "--audit-trail")
    train(*run_flags, *SAMPLING, *into(tmp_path / "off"), off, "--save-interval=1")
    on_policy, whole = (iteration(tmp_path / name, 1) for name in ("on", "off"))
    assert audit("updates", tmp_path / "on")[0] == 0 and differ(on_policy, whole)
    assert not differ(replay("a", "on"), on_policy) and not differ(replay("b", "on", off), whole)
    assert not differ(replay("c", "off", SAMPLING[1]), whole)
    assert TOP_TOKENS not in read_part(tmp_path / "off/0.pt")[0][0].columns
    recordings = ["--load-debug-rollout-data", tmp_path / "off/{rollout_id}.pt", SAMPLING[0]]
    for flag in ("--rollout-sampling-replay", "--use-score-centering"):
        assert f"{flag} needs the column" in refusal(*run_flags, *recordings, flag)


@pytest.mark.parametrize(
    ("way", "extra"),
    [pytest.param("agent", CENTRED, marks=pytest.mark.long), slow("single", []), slow("tools", [])],
)
def test_partial_rollouts_and_episodes_carry_it_and_resume(partial_run, tmp_path, way, extra):
    flags = [*partial_run(way), "--rollout-top-p=0.97", *extra, "--train-iters=3"]
    train(*flags, *into(tmp_path / "a"))
    for _ in range(3):
        train(*flags, *into(tmp_path / "b"), "--exit-interval=1")
    assert differing_state(*(iteration(tmp_path / name, 3) for name in "ab")) == []
    for record in read_part(tmp_path / "b/2.pt")[0].values():
        for one in record.segments():
            listed, mask = one.response_column(TOP_TOKENS), one.trained_mask()
            assert (listed == one.response[:, None]).any(axis=1)[mask].all()
    assert all(row["actor/fresh_logprob_diff"] < 1e-4 for row in read_metrics(tmp_path / "b")[:1])
