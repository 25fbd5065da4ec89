"""The default background of attributions: centroids that summarize the training rows."""

from dataclasses import replace

import numpy as np

from mlprune.network import Network
from mlprune.preparation._dataset import PreparedDataset

_SAMPLE_SIZE = 2560
_MAX_SAMPLE_CELLS = 2**21
_MIN_ROWS_PER_CENTROID = 5  # so that no centroid is a training row
_MAX_CENTROID_COUNT = 64


def attach_background(
    dataset: PreparedDataset, network: Network, input_indices: np.ndarray, importances: np.ndarray
) -> PreparedDataset:
    """Return `dataset` with a background in its encoding, unless that has one already.

    The centroids are the leaves of a k-d tree, with columns weighted by `importances`. Those are
    kept whose outputs, by `network` on `input_indices`, match quantiles of the rows' outputs.
    """
    encoding = dataset.model.encoding
    if encoding.background is not None:
        return dataset
    row_count = np.clip(_MAX_SAMPLE_CELLS // max(1, len(encoding.inputs)), 100, _SAMPLE_SIZE)
    # A row that is drawn many times could fill a leaf by itself.
    row_indices, counts = np.unique(dataset.draw_representative_rows(row_count), return_counts=True)
    inputs = dataset.compute_scaled_inputs(row_indices)
    used_inputs = np.unique(input_indices)
    coordinates = inputs[:, used_inputs] * importances[encoding.input_columns[used_inputs]]
    centroids = inputs[_partition_rows(coordinates)].mean(axis=1)

    def compute_outputs(rows: np.ndarray) -> np.ndarray:
        link_network = dataset.arrays.loss.to_link_scale(network)
        return link_network.predict(rows[:, input_indices], n_jobs=dataset.thread_count)[:, 0]

    centroid_count = min(_MAX_CENTROID_COUNT, len(centroids))
    levels = (np.arange(centroid_count) + 0.5) / centroid_count
    quantiles = np.quantile(compute_outputs(inputs).repeat(counts), levels)
    nearest = np.abs(compute_outputs(centroids) - quantiles[:, None]).argmin(axis=1)
    offset, scale = dataset.model.network.get_scaling("input")
    encoding = replace(encoding, background=centroids[nearest] * scale + offset)
    return replace(dataset, model=replace(dataset.model, encoding=encoding))


def _partition_rows(coordinates: np.ndarray) -> np.ndarray:
    """Return a matrix with the row indices of each leaf. A split drops the row at an odd median."""
    leaves = np.arange(len(coordinates))[None]
    while coordinates.size and (half_size := leaves.shape[1] // 2) >= _MIN_ROWS_PER_CENTROID:
        widest_axes = coordinates[leaves].var(axis=1).argmax(axis=1)
        order = coordinates[leaves, widest_axes[:, None]].argsort(axis=1, kind="stable")
        leaves = np.take_along_axis(leaves, order, axis=1)
        leaves = np.vstack([leaves[:, :half_size], leaves[:, -half_size:]])
    return leaves
