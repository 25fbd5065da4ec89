"""Construction, validation and prediction of `Network`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from twins import make_random_network

from mlprune import Network

WEIGHT = np.ones((2, 3))
BIAS = np.zeros(3)


def test_network_is_immutable_and_compares_by_value():
    weight = WEIGHT.copy()
    network = Network([weight], [BIAS], ["tanh"])
    weight[:] = 5
    expected = Network([WEIGHT], [BIAS], ["tanh"])
    assert network == expected
    assert pickle.loads(pickle.dumps(network)) == expected
    assert network.layer_sizes == (2, 3)
    assert network.n_parameters == 9
    with pytest.raises(ValueError, match="read-only"):
        network.weights[0][0, 0] = 1
    with pytest.raises(AttributeError):
        network.biases = [BIAS]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([], [], []), {}, "at least one"),
        (([WEIGHT], [BIAS[:2]], ["tanh"]), {}, r"biases\[0\] has shape"),
        (([WEIGHT, WEIGHT], [BIAS, BIAS], ["tanh"] * 2), {}, "previous layer has 3"),
        (([WEIGHT * np.nan], [BIAS], ["tanh"]), {}, "NaN"),
        (([WEIGHT], [BIAS], ["swish"]), {}, "Unknown activation"),
        (([WEIGHT], [BIAS], [("tanh", 2)]), {}, "no parameter"),
        (([WEIGHT], [BIAS], ["tanh"] * 2), {}, "one entry for each"),
        (([WEIGHT, WEIGHT.T], [BIAS, BIAS[:2]], ["softmax", "tanh"]), {}, "softmax"),
        (([WEIGHT], [BIAS], ["tanh"]), {"input_scale": [1, 0]}, "zero"),
        (([WEIGHT], [BIAS], ["tanh"]), {"output_offset": [1]}, "output_offset must have shape"),
        (([np.broadcast_to(0.0, (2, 10**6))], [BIAS], ["tanh"]), {}, "limit"),
    ],
)
def test_invalid_constructor_arguments_are_rejected(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        Network(*arguments, **options)


def test_frame_columns_are_selected_by_name(rng):
    network = make_random_network((2, 3, 1)).replace(input_names=["a", "b"])
    frame = pd.DataFrame(rng.normal(size=(5, 2)), columns=["b", "a"]).assign(note="text")
    expected = network.predict(frame[["a", "b"]].values)
    np.testing.assert_array_equal(network.predict(frame), expected)
    with pytest.raises(ValueError, match=r"lacks.*'a'"):
        network.predict(frame.drop(columns="a"))


def test_empty_input_gives_empty_predictions():
    network = make_random_network((2, 3, 4))
    assert network.predict(np.zeros((0, 2))).shape == (0, 4)
