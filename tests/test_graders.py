import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import InputError, Sample
from megatron_rl.rewards.graders import GRADERS


def grade(name, response, label):
    return GRADERS[name](Sample(response=response, label=label))


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        ("It costs 1,000.", "1000", "0"),
        ("So 3 of them cost $18.", "18", "3"),
        ("18.00", 18, 0),
        ("The change is -3", "-3", "3"),
        ("a loss of -$3", "-3", "3"),
        ("10-3", "3", "-3"),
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


@given(st.text())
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
