"""Plays episodes whose turns are written out, for tests of all that lies above a generator."""

from dataclasses import replace

from megatron_rl import Sample, SamplingParams
from megatron_rl.backends.whole_batch import run_episodes_everywhere
from megatron_rl.config import EpisodeConfig
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import ModelSource
from megatron_rl.runtime.ranks import Ranks


class Speaker:
    """Episode n says `scripts[n]`, turn by turn, and starts again if the episode does."""

    ranks = replicas = replica = Ranks()
    max_requests, lockstep_reason, version = 64, "", 0

    def __init__(self, folder):
        self.codec = Codec(ModelSource(folder))
        self.length_limit = self.codec.source.length_limit
        self.check_fits = self.length_limit.check

    def play(self, episodes, scripts, *, rows=None, max_new_tokens=999, **settings):
        """`settings` are for this call alone, so that tests can share the episodes' workers."""
        self._scripts, self.requests, self.notes = scripts, [], []
        runner = episodes.runner
        runner._config, runner._noted = EpisodeConfig(**settings), set()
        runner._note = self.notes.append
        rows = rows or [Sample(prompt="Go.")] * len(scripts)
        rows = [replace(r, index=n) if isinstance(r, Sample) else r for n, r in enumerate(rows)]
        sampling = SamplingParams(max_new_tokens=max_new_tokens)
        return run_episodes_everywhere(self, rows, sampling, runner)

    def text(self, tokens):
        return self.codec.decode(tokens, special_tokens=True)

    def serve(self, feed, sampling):
        feed.take(range(len(feed.requests.sizes)))
        turns_taken, first_seeds = {}, {}
        while feed.unfinished:
            for request in feed.arrivals("briefly"):
                if request.turn:
                    self.requests.append(request)
                    first_seed = first_seeds.setdefault(request.sample_id, request.seed)
                    is_fresh = request.seed == first_seed and request.key not in turns_taken
                    turns_taken[request.key] = 0
                    name = ("episode", request.sample_id)
                    turns_taken[name] = 0 if is_fresh else turns_taken.get(name, -1) + 1
                    tokens = self._say(self._scripts[request.sample_id], turns_taken[name], request)
                    feed.deliver(request.key, tokens, [-0.5] * len(tokens))
        groups = feed.own_groups(0, {})
        self.episodes = {s.index: s for group in groups.values() for s in group}
        self.counts = {index: one.result.counts for index, one in self.episodes.items()}
        return groups

    def _say(self, script, turn, request):
        tokens = self.codec.tokenizer.encode(script[turn], add_special_tokens=False)
        tokens = [*tokens, self.codec.tokenizer.eos_token_id][: request.turn.max_new_tokens]
        ends = range(1, len(tokens))
        end = next((n for n in ends if self.codec.is_stop(tokens[:n], request.turn.stop)), None)
        return tokens[:end]


def observations(sample):
    return [message["content"] for message in sample.messages if message["role"] == "tool"]


def masked(sample, kept):
    pairs = zip(sample.response_tokens, sample.loss_mask, strict=True)
    return [token for token, mask in pairs if mask == kept]
