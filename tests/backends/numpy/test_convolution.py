import numpy as np
import torch

import amptutor as flow


def test_a_batch_that_goes_in_several_uneven_rounds_matches_pytorch():
    generator = np.random.default_rng(0)
    arrays = [generator.normal(size=shape) for shape in [(19, 4, 40, 40), (6, 2, 3, 3)]]
    results = []
    for library in (flow, torch):
        x, weight = (library.tensor(a, dtype=library.float64, requires_grad=True) for a in arrays)
        y = library.nn.functional.conv2d(x, weight, stride=2, padding=1, groups=2)
        (y * y).sum().backward()
        results.append([tensor.detach().numpy() for tensor in (y, x.grad, weight.grad)])
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9)
