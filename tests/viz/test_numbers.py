"""Shares and decimals that do not mislead."""

import math

import pytest

from amptutor.viz.numbers import decimal, share


def test_only_none_and_all_read_as_none_and_all():
    counts = [0, 1, 500, 50_000, 99_600, 99_999, 100_000]
    expected = ["0%", "<0.1%", "0.5%", "50%", "99.6%", ">99.9%", "100%"]
    assert [share(count, total=100_000) for count in counts] == expected


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (65500.0, "65500"),
        (-0.0, "-0"),
        (0.375, "0.375"),
        (0.1, "0.1000000000000…"),
        (2**-24, "5.960464477539…e-8"),
        (1e20, "1e20"),
        (-math.inf, "-inf"),
        (math.nan, "NaN"),
    ],
)
def test_a_decimal_is_exact_or_says_that_it_is_cut(value, text):
    assert decimal(value) == text
