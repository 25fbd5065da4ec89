import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_single_threaded_torch():
    """Seed PyTorch and limit it to one thread, since more only add overhead on small layers."""
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(original_thread_count)


@pytest.fixture
def x():
    """Return 2,048 rows of 6 normally distributed inputs, which make 8 batches."""
    return torch.randn(2048, 6, generator=torch.Generator().manual_seed(1))
