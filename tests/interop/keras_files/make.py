"""Generate the ONNX files in this directory, each with Keras's outputs for some sample rows.

Run once with KERAS_BACKEND=tensorflow (needs tf2onnx) and once with KERAS_BACKEND=torch.
"""

import json
from pathlib import Path

import keras
import numpy as np
from keras import layers


def generate_architectures():
    """Yield the name and the layers of each model."""
    normalization = layers.Normalization()
    normalization.adapt(np.array([[0.0, -22.0, 270.0], [2.0, -18.0, 330.0]]))
    denormalization = layers.Normalization(mean=[5.0, 50.0], variance=[2.0, 9.0], invert=True)
    yield (
        "normalized",
        [normalization, layers.Dense(2, activation="relu"), layers.Dense(2), denormalization],
    )
    yield (
        "regressor",
        [
            layers.Rescaling([1.0, 0.5, 0.03], [-1.0, 10.0, -9.0]),
            layers.Dense(4),
            layers.BatchNormalization(),
            layers.Activation("gelu"),
            layers.Dropout(0.3),
            layers.Dense(3, activation="silu"),
            layers.BatchNormalization(),
            layers.Dense(3, activation="gelu"),
            layers.BatchNormalization(),
            layers.Dense(2),
        ],
    )
    yield (
        "classifier",
        [
            layers.Rescaling(0.01),
            layers.Flatten(),
            layers.Dense(4, activation="elu"),
            layers.Dense(4, activation=lambda x: keras.activations.gelu(x, approximate=True)),
            layers.Dense(3, activation="softplus", use_bias=False),
            layers.Dense(3),
            layers.LeakyReLU(0.2),
            layers.Dense(3, activation="softmax"),
        ],
    )
    yield (
        "binary",
        [
            layers.BatchNormalization(),
            layers.Dense(4, activation="relu"),
            layers.Dense(3, activation="selu"),
            layers.Dense(3, activation="tanh"),
            layers.Dense(1, activation="sigmoid"),
        ],
    )


def randomize_weights(model, rng):
    """Assign uniform random values to all weights except those of Normalization layers."""
    for weight in model.weights:
        if "normalization" not in weight.path or "batch" in weight.path:
            lower_bound = 0.5 if "variance" in weight.path else -1
            weight.assign(rng.uniform(lower_bound, 1, weight.shape).astype("float32"))


def main():
    rng = np.random.default_rng(0)
    for name, model_layers in generate_architectures():
        model = keras.Sequential([keras.Input((3,)), *model_layers])
        randomize_weights(model, rng)
        rows = rng.normal(size=(5, 3)).round(2)
        if name in ("normalized", "regressor"):
            rows = (rows * [1, 2, 30] + [1, -20, 300]).round(2)
        outputs = model.predict(rows.astype("float32"), verbose=0)
        path = Path(__file__).with_name(f"{name}_{keras.backend.backend()}.onnx")
        model.export(path, format="onnx", verbose=False)
        expected = {"rows": rows.tolist(), "outputs": outputs.tolist()}
        path.with_suffix(".json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
