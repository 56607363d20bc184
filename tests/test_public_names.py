"""A program that was written against a release keeps working."""

import json

import pytest

from tests.public_names import SNAPSHOT, accepts_all_calls, public_signatures


def test_every_released_name_takes_the_calls_that_it_took():
    now, released = public_signatures(), json.loads(SNAPSHOT.read_text())
    broken = {
        name: (old, now.get(name, "gone"))
        for name, old in released.items()
        if name not in now or not accepts_all_calls(old, now[name])
    }
    assert len(released) > 500 and broken == {}


A, B, C = "positional_or_keyword a", "positional_or_keyword b=1", "keyword_only c=2"


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ([A, B, C], True),
        ([A + "=0", B], True),
        ([A], False),
        ([B, A], False),
        ([A, B + "0"], False),
        ([A, B, "keyword_only c"], False),
        ([A, "positional_or_keyword c=2", B], False),
    ],
)
def test_only_optional_additions_pass(new, is_compatible):
    assert accepts_all_calls([A, B], new) is is_compatible
