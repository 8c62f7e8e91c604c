import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import InputError
from megatron_rl.rewards.final_answer import after_thinking
from megatron_rl.rewards.graders import GRADERS
from tests.support.rewards import score, suite
from tests.support.rows import turns


def grade(name, response, label):
    return GRADERS[name](response, label)


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        ("It costs 1,000.", "1000", "0"),
        ("So 3 of them cost $18.", "18", "3"),
        ("18.00", 18, 0),
        ("The change is -3", "-3", "3"),
        ("a loss of -$3", "-3", "3"),
        ("#### 18\nThat took 2 steps.", "18", "2"),
        (r"\boxed{18} after 2 steps", "18", "2"),
        (r"\boxed{\$1{,}250}", "1,250", "250"),
        ("#### Step 1\nShe has 7", "7", "1"),
        ("They are 1,2,3", "3", "123"),
        ("0.001", "1E-03", "3"),
        (r"\boxed{9+9=18}", "18", "9"),
        (r"\boxed{1\,000 \text{ pens}}", "1000", "1"),
        ("#### 1. Add them\nThe answer is 18", "18", "1"),
        ("#### **18**\nCheck 3", "18", "3"),
        ("It is .5", 0.5, 5),
        ("3+4=7", "3 + 4 = <<3+4=7>>7 pens\n#### 7", "#### 4"),
    ],
)
def test_gsm8k_reads_the_final_number(response, right, wrong):
    assert (grade("gsm8k", response, right), grade("gsm8k", response, wrong)) == (1, 0)


@given(st.integers(-(10**12), 10**12), st.sampled_from(["{}", "{:,}", "{}.00", "#### {:,}"]))
def test_gsm8k_reads_any_spelling_of_a_number(number, form):
    response = f"From 2 and 5, the answer is {form.format(number)}."
    assert (grade("gsm8k", response, number), grade("gsm8k", response, number + 1)) == (1, 0)


@given(st.text().filter(lambda text: after_thinking(text) is not None))
def test_any_text_gets_a_grade(response):
    assert grade("gsm8k", response + " #### 4", "4") == 1
    assert grade("exact", response, "never this") == 0


def test_exact_ignores_only_surrounding_space():
    assert [grade("exact", text, "Paris") for text in (" Paris\n", "paris", "Paris.", "")] == [
        1,
        0,
        0,
        0,
    ]
    assert grade("exact", "0", 0) == 1


@pytest.mark.parametrize("label", ["", "#DIV/0!", None, True, ["4"], float("nan")])
def test_a_label_without_an_answer_is_refused(label):
    with pytest.raises(InputError, match="no answer"):
        grade("gsm8k", "4", label)


@pytest.mark.parametrize("label", ["1/2", r"\frac{3}{4}", "x^2", r"\boxed{\sqrt{2}}", "1,5"])
def test_a_label_that_is_more_than_a_number_is_refused(label):
    with pytest.raises(InputError, match="ambiguous"):
        grade("gsm8k", "2", label)


@pytest.mark.parametrize("box", [r"\frac{2}{2}", "2/2", "2^{2}"])
def test_a_box_that_holds_more_than_a_number_earns_nothing(box):
    assert grade("gsm8k", rf"\boxed{{{box}}}", "2") == 0


@pytest.fixture(scope="module")
def graders():
    return {name: suite(rm_type=name) for name in ("gsm8k", "exact", "math", "deepscaler")}


@pytest.mark.parametrize("name", ["gsm8k", "exact", "math"])
def test_every_grader_reads_the_final_answer(graders, name):
    right = [
        r"<think>Is it \boxed{7}? No.</think> It is \boxed{9}.",
        r"\boxed{7}, or rather \boxed{9}",
        "<answer>9</answer> (checked 2 times)",
        r"<answer>\boxed{9}</answer> 7",
        "<answer>7</answer>\n#### 9",
        "<think>7</think>9<spare_7>",
        "<|channel|>analysis<|message|>7<|channel|>final<|message|>9",
    ]
    wrong = ["<think>so it could be 9", r"<think>7</think>\boxed{9}<think>or", r"\boxed{9…"]
    found = score(graders[name], right + wrong, label="9")[0]
    assert found == [1] * len(right) + [0] * len(wrong)
    assert not any(score(graders[name], right + wrong, label="7")[0])
    in_thought = score(graders[name], [r"\boxed{9}", "hm</think>9"], label=9, opening="<think>\n")
    assert in_thought[0] == [0, 1]


@pytest.mark.parametrize("name", ["gsm8k", "math"])
def test_a_box_in_the_thinking_is_no_answer(graders, name):
    response = [r"<think>maybe \boxed{7}</think>The answer is 9."]
    assert [score(graders[name], response, label=label)[0] for label in (9, 7)] == [[1], [0]]
    assert score(graders[name], ["#### 3/4", "The answer is 4/3"], label=3)[0] == [0, 0]


def test_a_prompt_that_only_mentions_thinking_opens_none(graders):
    assert score(graders["gsm8k"], ["4"], prompt="reason after <think>")[0] == [1]
    assert score(graders["gsm8k"], ["4"], opening="<think>\n\n</think>\n\n")[0] == [1]


def test_a_continued_turn_is_part_of_the_response(graders):
    for begun, rewards in (("\\boxed{", [1, 1]), ("<think>so", [0, 1])):
        responses = ["4} 5", "</think>4"]
        assert score(graders["gsm8k"], responses, prompt=turns("2+2", begun))[0] == rewards


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        ("It is 3/4", 0.75, 4),
        (r"so \frac{3}{4}", 0.75, 4),
        ("3 1/2 cups", 3.5, 2),
        ("3½", 3.5, 3),
        ("about $2 million", 2_000_000, 2),
        ("1.5k", 1500, 1.5),
        ("it fell to \u20134", -4, 4),
        ("5 km", 5, 5000),
        ("#### 3 + 4 = 7", 7, 3),
        ("3e-7", 3e-7, -7),
    ],
)
def test_gsm8k_reads_a_number_whole(response, right, wrong):
    assert (grade("gsm8k", response, right), grade("gsm8k", response, wrong)) == (1, 0)


@pytest.mark.parametrize("response", ["5²", "5^2", "√2", r"2\pi", "2/0", "5-2"])
def test_gsm8k_takes_no_part_of_an_expression_for_its_value(response):
    assert [grade("gsm8k", response, label) for label in (5, 2, -2, 0)] == [0, 0, 0, 0]


@pytest.mark.parametrize("label", ["(4)", "4-", "2 million", "1.5k", "3½", "5²", "\u20144"])
def test_a_label_that_would_be_misread_is_refused(label):
    with pytest.raises(InputError, match="ambiguous"):
        grade("gsm8k", "4", label)


def test_a_label_with_an_en_dash_is_negative():
    assert [grade("gsm8k", response, "\u20134") for response in ("-4", "4")] == [1, 0]


def test_math_compares_small_numbers_relatively(graders):
    responses = [r"\boxed{0.0000003}", r"\boxed{0}", r"\boxed{10^{-7}}", r"\boxed{0.0000001}"]
    for label in ("0.0000001", 1e-7):
        assert score(graders["math"], responses, label=label)[0] == [0, 0, 1, 1]
    assert score(graders["math"], responses, label=0)[0] == [0, 1, 0, 0]
    assert score(graders["math"], [r"\boxed{0.333333}"], label=r"\frac13")[0] == [1]


def test_math_reads_a_formula_or_a_sentence_in_a_tag(graders):
    responses = ["<answer>1+x^2</answer>", "<answer>It is $x^2+1$.</answer>", "<answer>1</answer>"]
    assert score(graders["math"], responses, label="x^2+1")[0] == [1, 1, 0]


def test_deepscaler_wants_a_box_after_the_thinking(graders):
    responses = [r"a</think>\boxed{4}", r"###Response \boxed{4}", r"\boxed{4}", "a</think>4"]
    assert score(graders["deepscaler"], responses)[0] == [1, 1, 0, 0]


@pytest.mark.parametrize("name", ["gsm8k", "exact", "math"])
@pytest.mark.parametrize("heading", ["Verification", "2. **Check it**", "**2. Check**", "2: Check"])
def test_a_heading_is_no_answer(graders, name, heading):
    response = [f"\\boxed{{18}}\n\n#### {heading}"]
    assert [score(graders[name], response, label=label)[0] for label in (18, 2)] == [[1], [0]]


def test_a_marker_without_a_number_starts_the_last_line():
    assert grade("exact", "It is this:\n#### Paris\n", "Paris") == 1
    assert grade("exact", "x = 1  #### set it", "y = 2  #### set it") == 0


@pytest.mark.parametrize(
    ("label", "right", "wrong"),
    [
        (r"50\%", r"\boxed{50\%}", r"\boxed{5\%}"),
        (r"2\sqrt{3}", r"<answer>2\sqrt{3} meters</answer>", "<answer>2 meters</answer>"),
        ("2", "<answer>It is 2 meters</answer>", r"<answer>2\sqrt{3} meters</answer>"),
        (r"\text{Yes}", "<answer>Yes</answer>", "<answer>No</answer>"),
        (r"So $\boxed{1}$ and $\boxed{2}$", r"\boxed{2, 1}", r"\boxed{2}"),
        ("1, 2", r"$\boxed{1}$ and $\boxed{2}$", r"$\boxed{3}$ and $\boxed{2}$"),
        ("[0.0000001, 1]", r"\boxed{[10^{-7}, 1]}", r"\boxed{[0.0000003, 1]}"),
        (r"\{0.0000001, 1\}", r"\boxed{\{1, 0.0000001\}}", r"\boxed{\{1, 0.0000003\}}"),
    ],
)
def test_math_reads_an_answer_whole(graders, label, right, wrong):
    assert score(graders["math"], [right, wrong], label=label)[0] == [1, 0]
