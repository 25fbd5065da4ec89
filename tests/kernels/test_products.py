import numpy as np
import pytest
from twins import assert_close

from mlprune import _kernels


@pytest.mark.parametrize(
    ("depth", "height", "width"), [(0, 3, 2), (1, 1, 1), (7, 33, 31), (300, 200, 5), (260, 9, 400)]
)
def test_add_product_is_correct_and_independent_of_thread_count(depth, height, width, rng):
    a = rng.normal(size=(depth, height))
    b = rng.normal(size=(depth, width))
    initial = rng.normal(size=(height, width))
    serial_result = initial.copy()
    parallel_result = initial.copy()
    _kernels.add_product(serial_result, a, b, thread_count=1)
    _kernels.add_product(parallel_result, a, b, thread_count=3)
    assert_close(serial_result, initial + a.T @ b)
    assert np.array_equal(serial_result, parallel_result)


@pytest.mark.parametrize("size", [1, 31, 32, 193, 420])
def test_mirrored_lower_triangle_equals_the_full_product(size, rng):
    a = rng.normal(size=(20, size))
    gram = np.zeros((size, size))
    _kernels.add_product(gram, a, a, thread_count=2, lower=True)
    _kernels.mirror_lower_triangle(gram)
    assert_close(gram, a.T @ a)


def test_incompatible_shapes_raise():
    with pytest.raises(ValueError, match="are incompatible"):
        _kernels.add_product(np.zeros((2, 2)), np.ones((3, 2)), np.ones((4, 2)), thread_count=1)
