"""Generate the papers' datasets.

Where a paper gives no generating function, a substitute has the dependencies that it states.
"""

from typing import Any

import numpy as np

# The results of one experiment for one seed, by the label under which they are printed.
Metrics = dict[str, Any]

# Table 1 of Zurada et al. For each column: the 1-based inputs in order of decreasing significance,
# and the gaps, which are the ratios of consecutive significances.
TABLE_1 = {
    "avg": (
        "1 3 8 6 9 20 18 5 4 10 12 2 15 19 13 17 16 11 14 7",
        "1.047 1.227 1.371 1.497 3.013 1.132 1.034 1.023 1.037 1.001 "
        "1.110 1.022 1.134 1.106 1.025 1.054 1.005 1.121 1.108",
    ),
    "abs": (
        "1 3 8 6 9 20 4 2 5 10 18 12 15 19 17 16 11 13 7 14",
        "1.071 1.223 1.329 1.218 2.979 1.118 1.040 1.029 1.029 1.100 "
        "1.100 1.130 1.007 1.052 1.034 1.121 1.003 1.167 1.034",
    ),
    "max": (
        "1 3 8 6 9 20 5 12 11 15 4 10 14 18 2 13 19 7 16 17",
        "1.015 1.146 1.181 1.454 1.402 1.030 1.061 1.284 1.026 1.030 "
        "1.000 1.105 1.018 1.029 1.013 1.447 1.046 1.078 1.137",
    ),
    "cor": (
        "1 3 8 6 9 4 7 2 14 12 11 15 5 16 13 18 17 10 19 20",
        "1.006 1.153 1.310 1.333 1.681 1.081 1.207 1.476 1.027 1.088 "
        "1.038 1.147 1.225 1.024 1.108 1.027 1.236 1.186 1.147",
    ),
}
# The exact mean squared partial derivatives of the Ishigami function.
ISHIGAMI_MEAN_SQUARED_DERIVATIVES = np.array([7.7196, 24.5, 10.9873])

_GLYPHS = """
.#####. ...#... .#####. ######. #....#. ####### .#####. #######
#.....# ..##... #.....# ......# #....#. #...... #...... ......#
#.....# .#.#... ......# ......# #....#. #...... #...... .....#.
#.....# ...#... ..####. .#####. ####### ######. ######. ....#..
#.....# ...#... .#..... ......# .....#. ......# #.....# ...#...
#.....# ...#... #...... ......# .....#. ......# #.....# ...#...
.#####. .#####. ####### ######. .....#. ######. .#####. ...#...

.#####. .#####. ...#... ######. .###### #####.. ####### #######
#.....# #.....# ..#.#.. #.....# #...... #....#. #...... #......
#.....# #.....# .#...#. #.....# #...... #.....# #...... #......
.#####. .###### #.....# ######. #...... #.....# #####.. #####..
#.....# ......# ####### #.....# #...... #.....# #...... #......
#.....# ......# #.....# #.....# #...... #....#. #...... #......
.#####. .#####. #.....# ######. .###### #####.. ####### #......
"""


def reconstruct_table_1(column: str) -> np.ndarray:
    """Return the significances in a column of Table 1, by input, computed from its gaps."""
    ranking_text, gap_text = TABLE_1[column]
    ranking = np.array(ranking_text.split(), int)
    gap_ratios = np.array(gap_text.split(), float)
    sorted_significances = 1 / np.cumprod([1, *gap_ratios])
    return sorted_significances[np.argsort(ranking)]


def make_experiment_1(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return 81 rows in which o1 depends on x1 and x2, o2 on x2 and x3, and nothing on x4."""
    X = np.random.default_rng(seed).uniform(-1, 1, (81, 4))
    x1, x2, x3, _ = X.T
    o1 = 0.4 * np.sin(x1) + 0.3 * x2
    o2 = 0.3 * x2 - 0.4 * np.tanh(x3)
    return X, np.column_stack([o1, o2])


def make_experiment_2(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return 500 rows with 20 inputs and 4 noisy outputs.

    The outputs depend on x1, x3, x8 and x9, on x6 times a random factor, and weakly on x2 and x4.
    """
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (500, 20))
    x1, x2, x3, x4, _, x6, _, x8, x9 = X.T[:9]
    x6 = x6 * rng.uniform(0, 2, len(X))
    strong_effects = np.column_stack(
        [x1 + 0.5 * x8 + 0.4 * x9, x3 - 0.6 * x6, 0.8 * x8 - 0.6 * x1, 0.6 * x3 + 0.5 * x9]
    )
    weak_effect = 0.03 * (x2 - x4)
    signal = 0.5 * np.tanh(strong_effects + weak_effect[:, None])
    return X, signal + 0.1 * rng.uniform(-1, 1, signal.shape)


def make_sine() -> tuple[np.ndarray, np.ndarray]:
    """Return 100 evenly spaced points of the sine function on (0, 4π)."""
    x = (np.arange(100) + 0.5) * (4 * np.pi / 100)
    return x[:, None], np.sin(x)


def _parse_glyphs() -> list[str]:
    """Return the 49 pixels of each glyph in `_GLYPHS`, as a string in row-major order."""
    glyphs = []
    for block in _GLYPHS.strip().split("\n\n"):
        lines = [line.split() for line in block.splitlines()]
        glyphs += ["".join(pixel_rows) for pixel_rows in zip(*lines, strict=True)]
    return glyphs


def make_patterns(copy_count: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return the hexadecimal digits as 7 by 7 pixels, with their four bits as the targets.

    Pixels and bits are ±0.5. Every copy after the first has Gaussian noise on its pixels.
    """
    is_set = np.array([[pixel == "#" for pixel in glyph] for glyph in _parse_glyphs()])
    X = np.tile(np.where(is_set, 0.5, -0.5), (copy_count, 1))
    noisy_copies = X[len(is_set) :]
    noisy_copies += np.random.default_rng(0).normal(0, 0.1, noisy_copies.shape)
    bits = (np.arange(len(X))[:, None] >> np.arange(4)) & 1
    return X, bits - 0.5


def make_ishigami(row_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Sample the Ishigami function with a = 7 and b = 0.1, uniformly on (-π, π)³."""
    X = np.random.default_rng(seed).uniform(-np.pi, np.pi, (row_count, 3))
    x1, x2, x3 = X.T
    return X, np.sin(x1) * (1 + 0.1 * x3**4) + 7 * np.sin(x2) ** 2
