import itertools
import operator
import random

import pytest

from fusetune.sizes import Symbol, Undecided, at, bounds, exact_quotient, parse_size, symbols_of
from fusetune.workloads.graph.layout import Layout

B, L, P = Symbol("b", 1, 3).size, Symbol("l", 1, 9).size, Symbol("p", 0, 7).size
NAMED = {"b": B, "l": L, "p": P}
POINTS = [
    dict(zip(NAMED, values, strict=True))
    for values in itertools.product(range(1, 4), range(1, 10), range(8))
]


def random_text(rng, depth):
    if not depth:
        return rng.choice([*NAMED, str(rng.randint(0, 5))])
    left, sign = random_text(rng, depth - 1), rng.choice(["+", "-", "*", "//", "//"])
    right = rng.randint(1, 6) if sign == "//" else random_text(rng, rng.randrange(depth))
    return f"({left} {sign} {right})"


@pytest.mark.parametrize("seed", range(4))
def test_arithmetic_bounds_and_orderings_agree_with_whole_numbers_everywhere(seed):
    rng = random.Random(seed)
    for text in (random_text(rng, 4) for _ in range(25)):
        size, code = parse_size(text, NAMED), compile(text, "", "eval")
        values = [eval(code, {}, point) for point in POINTS]
        assert [at(size, point) for point in POINTS] == values, text
        assert bounds(size) == (min(values), max(values)), text
        assert parse_size(str(size), NAMED) == size
        for compare in (operator.lt, operator.ge):
            if len(answers := {compare(value, 2) for value in values}) == 1:
                assert compare(size, 2) == answers.pop()
            else:
                with pytest.raises(Undecided):
                    compare(size, 2)


def test_one_polynomial_divides_another_only_exactly():
    assert exact_quotient(6 * B * (L + P), 2 * (P + L)) == 3 * B
    assert exact_quotient(B * L + 1, L) is None
    assert (L + P) - P == L and L - L == 0 and symbols_of([(P * B,)]) == symbols_of(B + P)


def test_code_for_whole_numbers_fails_where_it_would_guess():
    for guess in (lambda: range(L), lambda: bool(P), lambda: min(L, 4), lambda: L // B):
        with pytest.raises(Undecided):
            guess()


def test_a_layout_with_its_sizes_filled_in_is_the_fixed_one():
    def heads(b, length):
        split = Layout.dense((b, length, 24)).reshape((b, length, 3, 8)).permute((0, 2, 1, 3))
        return split.reshape((b * 3, length, 8))

    for b, length in itertools.product((1, 2), (1, 5)):
        assert at(heads(B, L), {"b": b, "l": length}) == heads(b, length)
