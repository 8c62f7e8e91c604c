"""`builtin:arithmetic`: one-step word problems that a 135M model can learn in minutes."""

from itertools import product

from megatron_rl.config import ARITHMETIC
from megatron_rl.util.keys import derive_seed, permutation

HELD_OUT_ROWS = 100

_PEOPLE = ("Mia", "Tom", "Ava", "Leo", "Zoe", "Sam", "Ivy", "Max")
_THINGS = ("pens", "apples", "books", "coins", "cards", "shells", "stamps", "cups")
_QUESTION = "{person} has {has} {things} and {event}. How many {things} does {person} have now?"


def arithmetic_rows(*, held_out: bool) -> list[dict[str, str]]:
    """The splits share no pair of numbers, in either order, so recall of a sum cannot pass."""
    rows = []
    for has, change in product(range(2, 10), range(1, 10)):
        if ((min(has, change) + 2 * max(has, change)) % 5 == 0) != held_out:
            continue
        events = {f"gets {change} more": has + change}
        if change < has:
            events[f"gives away {change}"] = has - change
        for (event, answer), person, things in product(events.items(), _PEOPLE, _THINGS):
            question = _QUESTION.format(person=person, has=has, things=things, event=event)
            rows.append({"question": question, "answer": str(answer)})
    shuffled = [rows[place] for place in permutation(len(rows), derive_seed(ARITHMETIC))]
    return shuffled[:HELD_OUT_ROWS] if held_out else shuffled
