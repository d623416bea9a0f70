import pytest
import torch


@pytest.fixture
def nan_in_new_tensors():
    """In this mode torch fills what it allocates with NaN, so a gradient that is left unwritten shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
