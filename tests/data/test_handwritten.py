import numpy as np

from amptutor.data import digits


def test_the_digits_are_all_there():
    train, test = digits()
    assert (train.x.shape, test.x.shape) == ((1437, 64), (360, 64))
    assert (train.x.dtype, train.y.dtype) == (np.float32, np.int64)
    assert (train.x.min(), train.x.max()) == (0, 1)
    # The class sizes that the data set's authors give for these 1,797 images.
    counts = np.bincount(np.concatenate([train.y, test.y]))
    assert counts.tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]


def test_no_test_image_is_a_training_image():
    train, test = digits()
    assert not {row.tobytes() for row in train.x} & {row.tobytes() for row in test.x}


def test_the_labels_belong_to_the_images():
    train, test = digits()
    distances = (train.x**2).sum(axis=1) - 2 * test.x @ train.x.T
    assert np.mean(train.y[distances.argmin(axis=1)] == test.y) > 0.97


def test_every_call_gives_the_same_split_in_its_own_arrays():
    first, _ = digits()
    expected = first.x.copy()
    first.x[:] = 0
    images, _ = digits(images=True)
    np.testing.assert_array_equal(images.x, expected.reshape(1437, 1, 8, 8))
