import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_pytorch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def distributions_check_their_arguments():
    """The first `torch.compile` in a process turns that off for good."""
    torch.distributions.Distribution.set_default_validate_args(True)
