import numpy as np
import pytest

from amptutor.data import Dataset


@pytest.fixture
def ten():
    return Dataset(x=np.arange(10.0).reshape(10, 1) * 2, y=np.arange(10))


def labels(batches):
    return [y.tolist() for _, y in batches]


def test_steps_give_full_batches_that_visit_every_example_equally(ten):
    batches = ten.batches(batch_size=4, steps=5)
    assert len(batches) == 5
    assert [len(y) for _, y in batches] == [4] * 5
    seen = np.concatenate(labels(batches))
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10))
    assert seen[:10].tolist() != seen[10:].tolist()


def test_a_batch_may_be_larger_than_the_data(ten):
    ((_, y),) = ten.batches(batch_size=30, steps=1)
    assert np.bincount(y).tolist() == [3] * 10


def test_epochs_end_with_a_shorter_batch(ten):
    batches = ten.batches(batch_size=4, epochs=2)
    assert len(batches) == 6
    assert [len(y) for _, y in batches] == [4, 4, 2] * 2
    assert sorted(np.concatenate(labels(batches)[3:])) == list(range(10))


def test_the_default_is_one_epoch(ten):
    assert labels(ten.batches(batch_size=4, shuffle=False)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_examples_stay_with_their_labels(ten):
    for x, y in ten.batches(batch_size=3, steps=7):
        np.testing.assert_array_equal(x[:, 0], 2 * y)


def test_the_order_depends_on_the_seed_alone(ten):
    batches = ten.batches(batch_size=4, steps=6, seed=1)
    assert labels(batches) == labels(batches) == labels(ten.batches(batch_size=4, steps=6, seed=1))
    assert labels(batches) != labels(ten.batches(batch_size=4, steps=6, seed=2))


def test_next_steps_by_hand(ten):
    batches = ten.batches(batch_size=4, steps=2)
    assert labels([next(batches), next(batches)]) == labels(batches)
    assert next(batches, None) is None


def test_writing_to_a_batch_leaves_the_data_alone(ten):
    x, _ = next(ten.batches(batch_size=10, shuffle=False))
    x[:] = -1
    assert ten.x.min() == 0


@pytest.mark.parametrize("length", [{"steps": 0}, {"epochs": 0}])
def test_zero_means_no_batches(ten, length):
    assert list(ten.batches(batch_size=4, **length)) == []


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1, but got 0"),
        ({"batch_size": 2.0}, TypeError, "batch_size must be an integer, but got 2.0"),
        ({"batch_size": True}, TypeError, "batch_size must be an integer"),
        ({"batch_size": 2, "steps": -1}, ValueError, "steps must be at least 0"),
        ({"batch_size": 2, "epochs": "3"}, TypeError, "epochs must be an integer"),
        ({"batch_size": 2, "seed": None}, TypeError, "seed must be an integer"),
        ({"batch_size": 2, "steps": 1, "epochs": 1}, ValueError, "steps or epochs, not both"),
    ],
)
def test_bad_arguments_are_refused_before_the_loop(ten, arguments, error, message):
    with pytest.raises(error, match=message):
        ten.batches(**arguments)
