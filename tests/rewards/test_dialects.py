"""Each dialect gives a function what its own trainer gives it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from textwrap import dedent

import pytest

from megatron_rl import InputError
from tests.support.marks import slow
from tests.support.paths import ROOT
from tests.support.rewards import score, suite
from tests.support.rows import turns

THOUGHT = "<think>hm</think>4"
SLIME_TYPES = """
from dataclasses import dataclass
from enum import Enum

@dataclass
class Sample:
    remove_sample: bool = False

    class Status(Enum):
        COMPLETED = "completed"
        TRUNCATED = "truncated"
"""


@pytest.fixture
def written(tmp_path):
    def write(code, name="f", file="own.py"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(dedent(code))
        return f"{tmp_path / file}:{name}"

    return write


def rewards_of(rewards, responses, **options):
    """A function's own assertions fail its samples, and the notes then say which."""
    found, _, notes = score(rewards, responses, **options)
    assert not notes
    return found


def test_the_examples_of_the_docs(written):
    page = (ROOT / "docs" / "rewards.md").read_text(encoding="utf-8")
    code = page.split("```python\n")[1].partition("```")[0]
    names = ("trl_style", "verl_style", "slime_style", "SwiftStyle")
    rewards = suite(*(written(code, name) for name in names))
    assert [reward.dialect for reward in rewards.rewards] == ["trl", "verl", "slime", "swift"]
    assert rewards_of(rewards, ["It is 4.", "It is 5."]) == [4, 0]


def test_slime(written):
    path = written("""
        from enum import Enum

        class Status(Enum):
            TRUNCATED = "truncated"

        async def f(args, sample, **kwargs):
            assert sample.prompt == "<user>2+2<end><assistant>"
            assert sample.messages == [{"role": "user", "content": "2+2"}]
            assert sample.response == "<think>hm</think>4"
            assert sample.label["ground_truth"] == "4"
            assert (args.n_samples_per_prompt, args.rollout_temperature) == (8, 1)
            assert args.rm_url is None and args.bonus == kwargs["bonus"] == 2
            assert (sample.status != Status.TRUNCATED) == (sample.status == "completed")
            return {"value": Status.TRUNCATED == sample.status}
    """)
    rewards, label = suite(path, rm_kwargs={"bonus": 2}, reward_key="value"), "4"
    row = {"reward_model": {"ground_truth": label}}
    assert rewards_of(rewards, [THOUGHT, THOUGHT + "…"], label=label, row=row) == [0, 1]


def test_slimes_own_class_and_its_group_form(written):
    written(SLIME_TYPES, file="slime/utils/types.py")
    path = written("""
        from slime.utils.types import Sample

        async def f(args, samples):
            assert all(isinstance(s, Sample) and not s.remove_sample for s in samples)
            return [len(samples) + (s.status is Sample.Status.TRUNCATED) for s in samples]
    """)
    assert rewards_of(suite(path), ["a", "b…", "c"], group_size=2) == [2, 3, 1]


@pytest.mark.parametrize(
    ("function", "skips", "keeps"),
    [
        ("def f(args, sample): return len(sample.response)", True, False),
        ("def f(solution_str): return len(solution_str)", False, True),
    ],
)
def test_the_flag_decides_on_special_tokens(written, function, skips, keeps):
    rewards = suite(written(function), rollout_skip_special_tokens=skips)
    assert rewards_of(rewards, [THOUGHT]) == [len(THOUGHT if keeps else "hm4")]


def test_ms_swift(written):
    path = written(
        """
        orms = {}

        class Length:
            def __init__(self, args=None, scale=1, **kwargs):
                self.most, self.scale, self.floor = args.max_completion_length, scale, args.floor

            def __call__(self, texts, response_token_ids, is_truncated, **kwargs):
                assert texts == ["<think>\\nhm</think>4", "<think>\\nhm"] and self.most == 512
                assert kwargs["finish_reason"] == ["stop", "length"]
                assert kwargs["trainer_state"].global_step == 3
                pairs = zip(response_token_ids, is_truncated)
                return [self.floor if cut else self.scale * len(ids) for ids, cut in pairs]

        orms["own_length"] = Length
        """,
        "own_length",
    )
    rewards = suite(path, rm_kwargs={"scale": 2, "floor": -1})
    assert rewards.description == "own_length (swift dialect)"
    rewards.check_columns({"prompt"})
    assert rewards_of(rewards, ["hm</think>4", "hm…"], opening="<think>\n") == [10, -1]


def test_verl(written):
    code = """
        def renamed(model_output, ground_truth, bonus=0):
            return (model_output == ground_truth) + bonus, "text"

        def batched(data_sources, solution_strs, ground_truths, extra_infos):
            assert data_sources == ["sums"] * 2 and extra_infos[0]["num_turns"] == 2
            pairs = zip(solution_strs, ground_truths)
            return [{"score": a == b, "length": len(a), "pred": a} for a, b in pairs]
    """
    paths = written(code, "renamed"), written(code, "batched")
    rewards = suite(*paths, rm_kwargs={"renamed": {"bonus": 10}})
    rewards.check_columns({"prompt"})
    found, metrics, _ = score(rewards, ["4", "500"])
    assert found == [12, 10]
    means = {"renamed": 10.5, "batched": 0.5, "batched/length": 2}
    assert metrics == {f"rewards/{name}/mean": mean for name, mean in means.items()}


def test_trl(written):
    code = """
        def get_penalty(limit, size=1):
            return lambda completion_ids: [-size * (len(ids) > limit) for ids in completion_ids]

        def logs(prompts, completions, trainer_state, log_metric, log_extra, **kwargs):
            assert prompts[0] == [{"role": "user", "content": "2+2"}]
            log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
            log_extra("size", [len(c[0]["content"]) for c in completions])
            return [0, 0]
    """
    paths = written(code, "get_penalty"), written(code, "logs")
    kwargs = {"get_penalty": {"limit": 2}}
    rewards = suite(*paths, rm_kwargs=kwargs, rm_completions_as_messages=True)
    found, metrics, _ = score(rewards, ["4", "444"])
    assert found == [0, -1] and metrics["rewards/logs/size/mean"] == 2
    assert metrics["rewards/logs/progress/mean"] == pytest.approx(1 / 3)


def test_a_function_may_name_the_prompts_own_column(written):
    code = """
        def trl(completions, prompt, messages):
            return [prompt == ["2+2"] and messages[0][0]["content"] == "2+2"]

        def verl(prompt, solution_str):
            return (prompt, solution_str) == ("2+2", "4")
    """
    assert rewards_of(suite(written(code, "trl"), written(code, "verl")), ["4"]) == [2]
    with pytest.raises(InputError, match="'question', would get the response"):
        suite(written("def f(question, response, ground_truth): return 0"))


def test_a_class_gets_its_arguments_through_its_kwargs(written):
    path = written("""
        class f:
            def __init__(self, args=None, **options):
                self.bonus = options.get("bonus", 0)

            def __call__(self, completions):
                return [self.bonus]
    """)
    assert rewards_of(suite(path, rm_kwargs={"bonus": 2}), ["4"]) == [2]


def test_no_other_key_stands_in_for_the_reward_key(written):
    code = "def f(solution_str): return {'score': 1, solution_str: 2}"
    found, _, (note,) = score(suite(written(code), reward_key="acc"), ["acc", "other"])
    assert found == [2, 0] and "--reward-key is 'acc'" in note


def test_a_continued_turn_goes_with_the_completion(written):
    path = written("""
        def f(prompts, completions):
            return [len(prompts[0]) == 1 and completions[0][0]["content"] == "Plan: add"]
    """)
    assert rewards_of(suite(path), [" add"], prompt=turns("2+2", "Plan:")) == [1]


@pytest.mark.slow
@pytest.mark.skipif(find_spec("trl") is None, reason="needs TRL")
def test_trls_own_functions():
    names = ("get_soft_overlong_punishment", "get_repetition_penalty_reward", "accuracy_reward")
    kwargs = {names[0]: {"max_completion_len": 12, "soft_punish_cache": 4}}
    rewards = suite(*(f"trl.rewards.{name}" for name in names), rm_kwargs=kwargs)
    assert rewards_of(rewards, [r"\boxed{4}", "5"], row={"solution": "4"}) == [0.5, 0]


@pytest.mark.parametrize(
    ("kwargs", "count", "cause"),
    [({"typo": 1}, 1, "'typo', which it does not take"), ({"bonus": 1}, 2, "the names are f, f_2")],
)
def test_arguments_that_would_be_ignored_are_refused(written, kwargs, count, cause):
    with pytest.raises(InputError, match=cause):
        suite(*[written("def f(solution_str, bonus=0): return 0")] * count, rm_kwargs=kwargs)


@pytest.mark.parametrize("has_init", [True, False])
def test_a_file_inside_a_package(written, has_init):
    written("VALUE = 3", file="own_package/shared.py")
    if has_init:
        written("from .scores.sums import f", file="own_package/__init__.py")
        written("", file="own_package/scores/__init__.py")
    code = "from ..shared import VALUE\ndef f(solution_str): return VALUE"
    assert rewards_of(suite(written(code, file="own_package/scores/sums.py")), ["4"]) == [3]


def test_a_packages_file_hides_no_library_of_its_name(written):
    written("raise SystemExit('heavy')", file="own_package/__init__.py")
    code = "from colorsys import ONE_THIRD\ndef f(solution_str): return 3 * ONE_THIRD"
    assert rewards_of(suite(written(code, file="own_package/colorsys.py")), ["4"]) == [1]


def test_a_packages_file_can_be_pickled_without_the_package(written):
    written("raise SystemExit('heavy')", file="own_package/__init__.py")
    code = "import pickle\ndef f(solution_str): return pickle.loads(pickle.dumps(f)) is f"
    assert rewards_of(suite(written(code, file="own_package/sums.py")), ["4"]) == [1]


def test_an_import_that_fails_shows_its_own_error(written, tmp_path, monkeypatch):
    written("", file="own_package/__init__.py")
    written("import absent_library", file="own_package/scores.py")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"No module named 'absent_library' \(scores.py, line 1"):
        suite("own_package.scores.f")


ASYNC = """
    import asyncio, os, time

    running, gate = 0, asyncio.Event()

    async def f(args, sample):
        global running
        while sample.response == "spin":
            pass
        if sample.response == "exit":
            os._exit(3)
        if sample.response == "block":
            time.sleep(0.4)
        if sample.response == "wait":
            await asyncio.sleep(99)
        if sample.response == "meet":
            running += 1
            if running == args.rm_concurrency:
                gate.set()
            await gate.wait()
            seen, running = running, running - 1
            return seen
        await asyncio.sleep(0.01)
        return 1
"""


@pytest.mark.parametrize(("settings", "most"), [({}, 64), ({"rm_concurrency": 5}, 5)])
def test_async_calls_run_side_by_side_up_to_the_limit(written, settings, most):
    """None returns until the limit's worth of them are in flight."""
    assert max(rewards_of(suite(written(ASYNC), rm_timeout=20, **settings), ["meet"] * 99)) == most


@pytest.mark.parametrize(
    ("response", "cause"), [("wait", "after 1 s"), slow("spin", "after 1 s"), ("exit", "status 3")]
)
def test_an_async_call_that_fails_costs_only_its_own_sample(written, response, cause):
    rewards = suite(written(ASYNC), rm_timeout=1, rm_concurrency=3)
    found, _, (note,) = score(rewards, ["a", response, "b", "c", "d"])
    assert found == [1, 0, 1, 1, 1] and cause in note


def test_async_calls_that_block_do_not_use_up_each_others_time(written):
    assert rewards_of(suite(written(ASYNC), rm_timeout=1), ["block"] * 4) == [1] * 4


def test_a_remote_reward():
    posted = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            is_first_try = posted.count(body) == 1
            status = {"busy": 503 if is_first_try else 200, "bad": 400}.get(body["response"], 200)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(b'{"reward": 0.5}' if body["response"] == "busy" else b"1")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rewards = suite(rm_type="remote_rm", rm_url=f"http://127.0.0.1:{server.server_port}/")
        found, _, (note,) = score(rewards, [THOUGHT, "busy", "bad"])
        server.shutdown()
    assert found == [1, 0.5, 0] and "400" in note and len(posted) == 4
    assert {"prompt": "<user>2+2<end><assistant>", "response": THOUGHT, "label": "4"} in posted
