"""One episode's crash fails no other, and nothing that users' code starts outlives its worker."""

import gc
import os
import resource
import signal
from collections import Counter
from dataclasses import replace

import psutil
import pytest

from megatron_rl import Episodes, Sample
from tests.support.paths import FIXTURES
from tests.support.ranks import launch
from tests.support.rewards import score, suite
from tests.support.scripts import Speaker, observations
from tests.support.talkers import hermes

CODE = FIXTURES / "episodes.py"
WORK = FIXTURES / "workers.py"
FINE, SEGFAULT = (hermes("echo", text=how) for how in ("", "segfault"))
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("count", "in_step"),
    [(6, False), pytest.param(64, False, marks=slow), pytest.param(64, True, marks=slow)],
)
def test_two_environments_segfault_and_no_other_fails(talker, tmp_path, count, in_step):
    speaker, log = Speaker(talker("example")), tmp_path / "log"
    scripts = [[FINE] * 4 + ["."] for _ in range(count)]
    scripts[1][1] = scripts[4][3] = SEGFAULT
    rows = [Sample(prompt="Go.", metadata={"log": log, "name": n}) for n in range(count)]
    episodes = Episodes(environment=f"{CODE}:Clock")
    samples = speaker.play(episodes, scripts, rows=rows, lockstep_episodes=in_step)
    calls = Counter(log.read_text().splitlines())
    for number, sample in enumerate(samples):
        if number in (1, 4):
            assert sample.outcome == "failed" and "status -11" in observations(sample)[-1]
            continue
        assert (sample.outcome, sample.reward, len(observations(sample))) == ("scored", 1, 4)
        restarts = speaker.counts[number].get("episode_restarts", 0)
        assert calls[f"{number} reset"] <= 1 + restarts <= 2 and calls[f"{number} call"] <= 8
    assert sum(counts.get("episode_restarts", 0) for counts in speaker.counts.values()) > 2


def test_a_function_that_segfaults_makes_no_episode_begin_again(talker):
    speaker, episodes = Speaker(talker("example")), Episodes(tools=[f"{CODE}:FAULTY"])
    scripts = [[hermes("misbehave", how=how), "."] for how in ("", "segfault", "")]
    (one,), (guilty,), (other,) = map(observations, speaker.play(episodes, scripts))
    assert one == other == "fine" and "status -11" in guilty
    assert not any("episode_restarts" in counts for counts in speaker.counts.values())


def has_ended(pid):
    try:
        process = psutil.Process(pid)
        return not psutil.wait_procs([process], 20)[1] or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", ["closed", "crashed"])
def test_a_child_that_detaches_itself_ends_with_its_worker(tmp_path, ending):
    rewards, file = suite(f"{WORK}:detaches"), tmp_path / "pids"
    found, _, _ = score(rewards, ["fine", ending], label=str(file))
    first = int(file.read_text().split()[0])
    assert found == [1, ending != "crashed"] and psutil.pid_exists(first) == (ending == "closed")
    del rewards
    gc.collect()
    assert all(has_ended(int(pid)) for pid in file.read_text().split())


def detach_and_be_killed(folder, file):
    episodes = Episodes(tools=[f"{WORK}:detach"])
    Speaker(folder).play(episodes, [[hermes("detach", file=file), "."]])
    os.kill(os.getpid(), signal.SIGKILL)


def test_and_with_a_rank_that_is_killed(talker, tmp_path):
    launch(1, detach_and_be_killed, talker("example"), str(tmp_path / "pid"))
    assert has_ended(int((tmp_path / "pid").read_text()))


def test_a_schedulers_sigterm_costs_no_sample():
    assert score(suite(f"{WORK}:is_signalled"), ["a", "b"])[0] == [1, 1]


def test_a_function_may_start_a_loop_and_processes_of_its_own():
    assert score(suite(f"{WORK}:starts_things", rm_timeout=20), ["a", "b"])[0] == [1, 1]


def play_many(folder, count, hard):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    speaker = Speaker(folder)
    speaker.info = replace(speaker.info, max_requests=count)
    rows = [Sample(prompt="Go.", label=count if hard > 1024 else 1)] * count
    samples = speaker.play(
        Episodes(agent=f"{WORK}:meets"), [["."]] * count, rows=rows, episode_timeout=150
    )
    return Counter(sample.failure or sample.reward for sample in samples)


@slow
@pytest.mark.parametrize("hard", [1024, 2**14])
def test_2000_agents_run_under_a_limit_of_1024_files(talker, hard):
    if hard > resource.getrlimit(resource.RLIMIT_NOFILE)[1] >= 0:
        pytest.skip("this machine's hard limit is lower")
    assert launch(1, play_many, talker("example"), 2000, hard).values == [{1: 2000}]
