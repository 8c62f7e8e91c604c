"""What needs no sandbox: a row's tests, a response's code, and values on their way between."""

import json
import math
from collections import Counter, OrderedDict, deque

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import InputError
from megatron_rl.rewards.code.answers import is_same_output, is_same_result, last_code_block
from megatron_rl.rewards.code.cases import Pairs, read_tests
from megatron_rl.rewards.code.harness.values import Exchange


@pytest.mark.parametrize(
    ("response", "code"),
    [
        ("```python\na\n```\nor\n```python\nb\n```", "b"),
        ("```\na\n```\nor\n```\nb\n```", "b"),
        ("```python\na\n```\nOutput:\n```\n3\n```\n```python\n>>> a\n```", "a"),
        ("```\ndef f(): 1\n```\nUse it:\n```python\nprint(f())\n```", "def f(): 1"),
        ("```py\ndef f(): 1\n```\nBetter:\n```py\ndef f(): 2\n```", "def f(): 2"),
        ("I use ```python fences.\n```python\na```\nDone.", "a"),
        ("Here is `f`: ```python\na\n```", "a"),
        ("~~~python\na\n```\n~~~", "a\n```"),
        ("```Python3\r\na\r\n```\r\n```text\n5\n```", "a"),
        ("Try this: ```py\na\n```</answer>", "a"),
        ("1. Run\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b"),
        ('```python\n"""\n    ```\n"""\n```', '"""\n    ```\n"""'),
        ("````python\n```\n````", "```"),
        ("```python\na", "a"),
        ("```python\nif a:\n    b\n    ```\n    Done.", "if a:\n    b"),
        ("```python\na\n```\n```", "a"),
        ("<think>```python\na\n```</think>```python\nb\n```", "b"),
        ("<think>```python\na\n```</think>No.", None),
        ("<think>```python\na\n```", None),
        ("def f(): return ```1```", None),
    ],
)
def test_the_last_block_of_python(response, code):
    assert last_code_block(response, ["f"]) == code


@pytest.mark.parametrize(
    ("found", "expected", "is_same"),
    [
        ("1  2 \r\n3\n\n", "1 2\n3", True),
        ("2 1", "1 2", False),
        ("1", "1\n1", False),
        ("yes", "YES", False),
        ("3.0", "3", False),
        ("007", "7", False),
        ("1000000000001", "1000000000000", False),
        ("3", "3.000000", True),
        ("0.3333333333", "0.333333", True),
        ("0.3334", "0.333333", False),
        ("nan", "1.5", False),
        ("1_0", "10.0", False),
    ],
)
def test_outputs(found, expected, is_same):
    assert is_same_output(found, expected) == is_same


@pytest.mark.parametrize(
    ("found", "expected", "is_same"),
    [
        ([0.1 + 0.2, {1: (2,)}], [0.3, {"1": [2]}], True),
        (10**18 + 1, 10**18, False),
        (2.0, 2, True),
        ("2", 2, False),
        (math.nan, 1.0, False),
        ([1], [1, 2], False),
        (1, [1], False),
    ],
)
def test_results(found, expected, is_same):
    assert is_same_result(json.dumps(found), expected, may_be_wrapped=False) == is_same


@pytest.mark.parametrize(
    ("stored", "meant"),
    [
        ({"inputs": [["1", "2"]], "outputs": [[3]], "fn_name": None}, Pairs(["1\n2\n"], ["3\n"])),
        ({"inputs": ['[1]\n"a"\n'], "outputs": ["true"], "fn_name": "f"},
         Pairs([[[1], "a"]], [True], "f")),
        ({"inputs": [[{"1": 2}, "3"]], "outputs": ["4"], "fn_name": "f"},
         Pairs([[{1: 2}, "3"]], ["4"], "f")),
        ({"input": ["1\r\n"], "output": ["2"]}, Pairs(["1\n"], ["2"])),
    ],
)  # fmt: skip
def test_pairs_as_objects_or_text(stored, meant):
    assert {read_tests(form(stored), {}) == meant for form in (dict, json.dumps, repr)} == {True}


def test_a_list_of_pairs():
    assert read_tests('[{"input": "4", "output": "8"}]', {}) == Pairs(["4"], ["8"])


@pytest.mark.parametrize("text", ["1", "'a'"])
def test_texts_stay_apart_in_a_cell_that_numpy_printed(text):
    asserts = [f"assert f({text}) == {n}" for n in range(9)]
    assert read_tests(str(np.array(asserts, object)), {}).source == "\n".join(asserts)
    pairs = "{'inputs': ['1' '2'], 'outputs': ['3'\n '4']}"
    assert read_tests(pairs, {}) == Pairs(["1", "2"], ["3", "4"])


def test_a_number_may_be_of_any_length():
    tests = read_tests(f'{{"fn_name": "f", "inputs": [[]], "outputs": [1{"0" * 5000}]}}', {})
    assert is_same_result("1" + "0" * 5000, tests.outputs[0], may_be_wrapped=False)


@pytest.mark.parametrize(
    ("tests", "names"),
    [
        (["assert abs(f(1) - 2) < 1e-6", "assert g('\"')"], {"f", "g"}),
        ("assert math.isclose(gcd(4, 6), 2)", {"gcd"}),
        ("assert Counter(copy(np.zeros(1))) == Counter()", {"copy"}),
        ("assert sum(1, 2) == 3", {"sum"}),
        ("def same(a, b):\n    assert a == b\nsame(Solution().f(), 1)", {"Solution"}),
        ({"assert_case": ["assert f() == 1"]}, {"f"}),
    ],
)
def test_the_names_that_are_left_to_the_solution(tests, names):
    forms = [tests] if isinstance(tests, str) else [tests, json.dumps(tests), repr(tests)]
    assert [read_tests(form, {}).names for form in forms] == [names] * len(forms)


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        (None, "no tests"),
        ("[]", "no tests"),
        ({"inputs": [], "outputs": []}, "no tests"),
        ({"inputs": ["1"], "outputs": []}, "same length"),
        ({"inputs": ["1"], "outputs": ["\n"]}, "an empty program would pass"),
        ({"inputs": [1], "outputs": [1], "fn_name": "f"}, "a list of its arguments"),
        ({"input": "1"}, "takes asserts"),
        ('{"inputs": ["1"', "cannot read"),
        (42, "takes asserts"),
        ("f(1) == 2", "no assert"),
        ("assert f(", "no Python"),
        ("assert f()\ndef test_more(fixture):\n    assert f(1)", "test_more needs pytest"),
        ("class Cases(unittest.TestCase):\n    def test(self):\n        assert f()", "unittest"),
        ([{"input": "1", "output": "2", "testtype": "functional"}], "'fn_name'"),
        ([{"input": "1", "output": "2", "testtype": t} for t in ("stdin", "functional")], "all be"),
        ("def check(candidate):\n    assert candidate()", "'entry_point'"),
    ],
)
def test_tests_that_cannot_grade_are_refused(tests, cause):
    with pytest.raises(InputError, match=cause):
        read_tests(tests, {})


def test_a_type_that_names_no_call_leaves_the_tests_a_programs():
    tests = [{"input": "1", "output": "2", "type": kind} for kind in ("public", "hidden")]
    assert read_tests(tests, {}) == Pairs(["1", "1"], ["2", "2"])


def test_reading_tests_runs_none(tmp_path):
    read_tests(f"open({str(tmp_path / 'ran')!r}, 'w')\nassert f()", {})
    assert not any(tmp_path.iterdir())


SIMPLE = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(), st.binary()),
    *(st.fractions(), st.decimals(allow_nan=False), st.complex_numbers(allow_nan=False)),
    *(st.dates(), st.timedeltas(), st.builds(range, st.integers()), st.sampled_from([int, list])),
)
VALUES = st.recursive(
    SIMPLE,
    lambda inner: st.one_of(
        *(st.lists(inner, max_size=3).map(kind) for kind in (list, tuple, deque)),
        *(st.lists(SIMPLE, max_size=1).map(kind) for kind in (set, frozenset, Counter)),
        *(st.dictionaries(SIMPLE, inner, max_size=3).map(kind) for kind in (dict, OrderedDict)),
    ),
    max_leaves=6,
)


@given(VALUES)
def test_plain_data_arrives_as_it_was(value):
    sent = json.dumps(Exchange(None, None).encode((value, value)))
    first, second = Exchange(None, None).decode(json.loads(sent))
    assert repr(first) == repr(second) == repr(value)
    assert first is second or not isinstance(value, list | dict | set)
