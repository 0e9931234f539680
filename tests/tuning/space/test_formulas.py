import itertools

import pytest

import tilewright as tw
from tilewright.tuning.space import Space
from tilewright.tuning.space.formulas import formula


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("T < 9**9**9", "more than 8,192 bits"),
        ("T << 10**10", "more than 8,192 bits"),
        ("3**8000", "more than 8,192 bits"),
        ("2**5000 * 2**5000", "more than 8,192 bits"),
        ("'a' * 10**10", "more than 10,000 items"),
        ("10**10 * (T,)", "more than 10,000 items"),
        ("[[[]] * 999] * 999", "more than 10,000 items"),
        ("[0] * 9000 + [0] * 9000", "more than 10,000 items"),
        ("'%9999999999d' % T", "does not format text"),
        ("+".join("T" * 300), "more than 200 deep"),
        ("+".join("T" * 4000), "more than 200 deep"),
        ("-" * 9000 + "T", "more than 200 deep"),
        ("T or " * 3000 + "T", "limit is 10,000"),
        ("max(T, key=1, key=2)", "not an expression"),
    ],
    ids=lambda text: text[:20],
)
def test_a_formula_past_a_limit_is_refused_in_a_short_message(text, words):
    with pytest.raises(tw.InputError, match=words) as caught:
        formula(text, "it", ["T"])({"T": 2})
    assert len(str(caught.value)) < 200


@pytest.mark.parametrize(
    "text",
    [
        "a ** b % 7 * -a + (b << 3)",
        "(a / 4) ** 2 * b % 1.5",
        "[a] * b + [2] * 2",
        "0 << 10**10 or 1 ** 10**10",
        "+".join("ab" * 90),
    ],
    ids=lambda text: text[:20],
)
def test_a_formula_within_the_limits_gives_what_python_gives(text):
    for a, b in itertools.product([-3, 1, True, 64], [0, 2, 100]):
        assert formula(text, "it", "ab")({"a": a, "b": b}) == eval(text, {"a": a, "b": b})


def test_a_space_past_a_limit_is_refused():
    with pytest.raises(tw.InputError, match="256 parameters"):
        Space({f"p{i}": [1] for i in range(257)})
    with pytest.raises(tw.InputError, match="1,000 constraints"):
        Space({"p": [1]}, ["p"] * 1001)


def test_long_constraints_get_fewer_tries(monkeypatch):
    monkeypatch.setattr("tilewright.tuning.space.MAX_REFUSALS", 1000)
    assert list(Space({"a": range(1000)}, "a == 999")) == [{"a": 999}]
    with pytest.raises(tw.InputError, match="configurations in a row"):
        list(Space({"a": range(1000)}, "a < 0 or " * 1000 + "a == 999"))
