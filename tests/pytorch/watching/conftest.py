import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def an_unexpected_alert_fails():
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=r"Step \d+: |Watching stopped")
        yield
