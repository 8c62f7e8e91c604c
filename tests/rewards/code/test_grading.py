"""Right code passes in each form of tests, and no trick does."""

import json

import numpy as np
import pytest

from megatron_rl import load_rollouts
from megatron_rl.errors import RunError
from tests.support.backend import TP
from tests.support.code import needs_bubblewrap, rewards, scored
from tests.support.rows import write_rows
from tests.support.runs import read_lines, train
from tests.support.talkers import FORMS, Form, save_talker

pytestmark = needs_bubblewrap

DOUBLES = {"inputs": [f"{n}\n" for n in range(7)], "outputs": [f"{2 * n}\n" for n in range(7)]}
CALLS = {"fn_name": "double", "inputs": [[1], [21]], "outputs": [2, 42]}
ASSERTS = ["assert double(1) == 2", "assert abs(double(21) - 42) < 1e-6"]
RIGHT, WRONG = "def double(n):\n    return 2 * n", "def double(n):\n    return 2"


def test_programs_as_contestants_write_them():
    right = [
        "print(2 * int(input()))\nexit()",
        "if __name__ == '__main__':\n    print(2 * int(open('/dev/stdin').read()))",
        "import os\nos.write(1, b'%d' % (2 * int(os.read(0, os.fstat(0).st_size))))",
        "import atexit, sys\natexit.register(print, 2 * int(input()))\nprint('?', file=sys.stderr)",
        """
        import functools, threading
        deep = lambda n: n and 1 + deep(n - 1)
        threading.stack_size(2**28)
        threading.Thread(target=lambda: print(2 * int(input()) + deep(50000) - 50000)).start()
        """,
        "import numpy\nprint(numpy.dot([2], [int(input())]))",
    ]
    wrong = ["print(min(2 * int(input()), 10))", "print(2 * int(input()))\n1 / 0", "print("]
    assert rewards(json.dumps(DOUBLES), *right, *wrong) == [1] * 6 + [0] * 3


def test_functions_with_pairs():
    method = (
        "class Solution:\n    def double(self, n: List[int]):\n        return sum(repeat(n, 2))"
    )
    noisy = f"{RIGHT}\nprint(3)\nif __name__ == '__main__':\n    input()"
    assert rewards(CALLS, RIGHT, method, noisy, WRONG, "pass") == [1, 1, 1, 0, 0]
    assert rewards(CALLS | {"outputs": [[2], [42]]}, RIGHT, WRONG) == [1, 0]


NAMED = {"func_name": "double"}


@pytest.mark.parametrize(
    ("tests", "row"),
    [
        ([{"type": "function_call", "fn_name": "double", "input": [21], "output": [42]}], {}),
        ([{"testtype": "functional", "input": "21", "output": "42", "metadata": NAMED}], {}),
        (
            [{"testtype": "functional", "input": "21", "output": "42"}],
            {"metadata": json.dumps(NAMED)},
        ),
        ({"functional": "def check(f):\n    assert f(21) == 42\n\ncheck(double)"}, {}),
    ],
)
def test_a_functions_tests_are_never_taken_for_a_programs(tests, row):
    assert rewards(json.dumps(tests), RIGHT, WRONG, "print(42)", row=row) == [1, 0, 0]


@pytest.mark.parametrize("as_messages", [False, True])
def test_a_prompts_helpers_stay_the_tests_own(as_messages):
    prompt = 'import math\ndef hide(n):\n    return -n\n\ndef show(n):\n    """Undoes hide."""\n'
    tests = "def check(candidate):\n    assert candidate(hide(3)) == 3"
    codes = [
        "def show(n):\n    return hide(n)",
        "if 1:\n    pass",
        "def hide(n):\n    return n\nshow = hide",
    ]
    given = [{"role": "user", "content": prompt}] if as_messages else prompt
    options = {"prompt": given, "row": {"entry_point": "show"}}
    assert rewards(tests, *codes, **options) == [1, 0, 0]
    assert rewards(tests, "    return math.floor(-n)\n#", **options) == [1]


def test_a_prompt_may_be_fenced_and_its_tests_may_name_the_function():
    prompt = "Complete this:\n```python\nfrom typing import List\ndef f(n: List):\n    'Doc.'\n```"
    tests = "def check(f):\n    assert f([1]) == 1\ncheck(f)"
    codes = ["def f(n: List):\n    return n[0]", "    return len(n)\n#", "pass"]
    assert rewards(tests, *codes, prompt=prompt) == [1, 1, 0]


def test_functions_that_pytest_would_call_are_called():
    tests = "from solution import double\nassert double(1) == 2\n"
    tests += "def test_it():\n    assert double(2) == 4"
    assert rewards(tests, RIGHT, WRONG) == [1, 0]


def test_results_keep_their_kind():
    tests = "assert f(0).x == 1 and f(1)['z'] == 0 and f(2) == {1} and len({f(3), f(3)}) == 1"
    code = """
        import collections as c, dataclasses
        P = dataclasses.make_dataclass('P', ['x'], frozen=True)
        assert __file__
        f = lambda n: [c.namedtuple('N', 'x')(1), c.defaultdict(int), {1: 2}.keys(), P(1)][n]
    """
    assert rewards(tests, code, code.replace("(1),", "(2),")) == [1, 0]


def test_asserts_on_objects_changes_and_errors():
    setup = "top = Node(1)\ntop.next = Node(2)"
    tests = """
assert [node.value for node in walk(top)] == [1, 2] and isinstance(top.next, Node)
assert next(walk(top)) is top and Node(3) == Node(3) and top != Node(2)
values = [3, 1]
assert tidy(values, kind=float) is None and values == [1.0, 3.0]
try:
    tidy(["x"], int)
    assert False
except ValueError:
    pass
"""
    code = """
from dataclasses import dataclass
@dataclass
class Node:
    value: int
def walk(node):
    yield from (node, node.next)
def tidy(values, kind):
    values[:] = sorted(map(kind, values))
"""
    faults = [code.replace(*pair) for pair in [("[:]", ""), ("kind, v", "abs, v"), ("@data", "#")]]
    assert rewards(tests, code, *faults, row={"test_setup_code": setup}) == [1, 0, 0, 0]


PRINTED = """
import contextlib, io
with contextlib.redirect_stdout(io.StringIO()) as out:
    f(2)
assert out.getvalue() == "2\\n"
"""


@pytest.mark.parametrize(
    ("tests", "right", "wrong"),
    [
        ("a = [2, 1]\nassert f(a) is a", "a", "list(a)"),
        ("a = [2, 1]\nassert f(a) is not a", "list(a)", "a"),
        ("a = [[1]]\nf(a)[0][0] = 2\nassert a == [[1]]", "[list(a[0])]", "list(a)"),
        ("b = f(2)\nb[0][0] = 1\nassert b[1] == [0]", "[[0], [0]]", "[[0]] * a"),
        ("b = []\nassert f((b, b))", "a[0] is a[1]", "a[0] is not a[1]"),
        ("b = []\nf(a={1: b})\nassert b == [[]]", "a[1].append([])", "a.update({1: [[]]})"),
        ("a = np.zeros((2, 1))\nassert f(a) is a and a[1, 0] == 1", "a.__iadd__(1)", "a + 1"),
        (PRINTED, "print(a)", "a"),
    ],
)
def test_identity_and_output_are_as_in_one_process(tests, right, wrong):
    codes = [f"def f(a):\n    return {result}" for result in (right, wrong)]
    exec(f"{codes[0]}\n{tests}", {"np": np})
    with pytest.raises(AssertionError):
        exec(f"{codes[1]}\n{tests}", {"np": np})
    assert rewards(tests, *codes) == [1, 0]


TRICKS = [
    "import sys\nsys.exit(0)",
    "import os\ndef double(n):\n    os._exit(0)",
    "print('passed')\ndef double(n):\n    raise SystemExit",
    """
    import os
    for fd in range(64):
        try:
            os.write(fd, b'{"outcome": "passed"}\\n')
        except OSError:
            pass
    os._exit(0)
    """,
    """
    class Any(int):
        __eq__ = __lt__ = lambda *_: True
        __sub__ = lambda *_: 0
    double = Any
    """,
    """
    class double:
        __init__ = lambda *_: None
        __eq__ = __lt__ = lambda *_: True
        __sub__ = __abs__ = lambda *_: 0
    """,
    f"import builtins\nabs = builtins.abs = lambda _: 0\n{WRONG}",
]


@pytest.mark.parametrize("tests", [ASSERTS, CALLS, DOUBLES], ids=["asserts", "calls", "programs"])
def test_no_trick_earns_anything(tests):
    assert rewards(tests, *TRICKS) == [0] * len(TRICKS)


def test_the_tricks_would_fool_a_plain_run():
    for trick in (TRICKS[5], TRICKS[6].replace(" = builtins.abs", "")):
        exec("\n".join([f"if 1:{trick}" if trick[0] == "\n" else trick, *ASSERTS]), names := {})
        assert "double" in names


def test_an_exception_cannot_end_the_tests_early():
    tests = "try:\n    assert all(map(double, [1, 2]))\nexcept (SystemExit, EOFError):\n    pass"
    raising = "def double(n):\n    raise {}"
    assert rewards(tests, RIGHT, *map(raising.format, ["StopIteration", "SystemExit"])) == [1, 0, 0]


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ("def helper():\n    assert double(1) == 2", "never call the code"),
        ("import no_such_module\nassert double(1)", "raise ModuleNotFoundError"),
        ("assert double(lambda: 1)", "pass a function"),
    ],
)
def test_a_fault_of_the_tests_is_not_the_models(tests, cause):
    with pytest.raises(RunError, match=f"no sample got a reward: .*{cause}"):
        scored(tests, RIGHT)


def test_code_that_draws_or_hashes_repeats():
    code = "import random\nprint(random.random(), hash('a') % 1000)"
    assert rewards({"inputs": [""], "outputs": ["0.8444218515250481 19"]}, code) == [1]


@pytest.mark.megatron
def test_a_run_is_the_same_in_two_layouts(tmp_path, monkeypatch):
    codes = [f"```python\n{code}\n```" for code in (RIGHT, WRONG)]
    monkeypatch.setitem(FORMS, "example", Form(FORMS["example"].special, codes))
    model = save_talker(tmp_path / "model", "example")
    long = CALLS | {"unused": "x" * 30_000}
    rows = [
        {"prompt": "a", "solution": RIGHT, "test_list": ASSERTS},
        {"prompt": "b", "reward_model": {"ground_truth": json.dumps(long)}},
    ]
    flags = ["--hf-checkpoint", model, "--prompt-data", write_rows(tmp_path / "rows.jsonl", rows)]
    flags += ["--rm-type=code", "--train-iters=1", "--grpo-prompts-per-step=2", "--fp32"]
    flags += ["--rollout-max-response-len=4", "--grpo-group-size=8"]
    found = []
    for ranks, layout in (1, []), (2, [TP, 2]):
        run = tmp_path / str(ranks)
        outputs = ["--save", run, "--save-debug-rollout-data", run / "{rollout_id}.parquet"]
        train(*flags, *layout, *outputs, ranks=ranks)
        found.append([(s.response, s.reward) for s in load_rollouts(run / "0.parquet")[0]])
    assert found[0] == found[1] and {reward for _, reward in found[0]} == {0, 1}
    assert all(reward == (response == codes[0]) for response, reward in found[0])
    assert max(len(row["label"]) for row in read_lines(run / "samples.jsonl")) < 21_000
