"""Feature selection on tables with more columns than rows."""

import numpy as np
import pytest

from mlprune import NoSignalWarning, PrunedMLPClassifier, PrunedMLPRegressor
from mlprune.pruning import Moments, compute_binned_r2


@pytest.mark.parametrize("options", [{}, {"n_features_to_select": 3}])
def test_nonlinear_effects_are_selected_without_a_full_covariance(options, rng, monkeypatch):
    covariance_sizes = []
    original_init = Moments.__init__

    def record_covariance_size(self, mean, covariance):
        covariance_sizes.append(len(covariance))
        original_init(self, mean, covariance)

    monkeypatch.setattr(Moments, "__init__", record_covariance_size)
    X = rng.normal(size=(200, 1500))
    y = 2 * X[:, 7] + X[:, 600] ** 2 + 1.5 * np.cos(2 * X[:, 1499]) + 0.2 * rng.normal(size=200)
    model = PrunedMLPRegressor(random_state=0, **options).fit(X, y)
    assert model.get_support(indices=True).tolist() == [7, 600, 1499]
    assert max(covariance_sizes, default=0) <= 1000


def test_wide_noise_keeps_no_column():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 2000))
    # This draw advances the generator to a target that the search can overfit.
    rng.choice(2000, 5, replace=False)
    with pytest.warns(NoSignalWarning):
        model = PrunedMLPRegressor(random_state=0).fit(X, rng.normal(size=200))
    assert not model.get_support().any()


def test_binned_r2_matches_the_adjusted_r2_of_bin_means(rng):
    levels = np.c_[rng.integers(4, size=900), rng.random(900) < 0.01, rng.random(900) > 0.01]
    inputs = np.tile(levels.astype(float), 300)
    responses = levels**2 @ rng.normal(size=(3, 2)) + rng.normal(size=(900, 2))
    actual_r2 = compute_binned_r2(inputs, responses)
    for column_index, column in enumerate(levels.T):
        bins = [responses[column == level] for level in np.unique(column)]
        squared_residuals = sum(len(values) * values.var(axis=0) for values in bins)
        expected_r2 = 1 - squared_residuals / (900 - len(bins)) / responses.var(axis=0)
        np.testing.assert_allclose(actual_r2[column_index::3], [expected_r2] * 300)


def test_wide_classifier_drops_the_noise_columns(rng):
    X = rng.normal(size=(200, 1000))
    y = X[:, [5, 300, 700]].sum(axis=1) + 0.4 * rng.normal(size=200) > 0
    kept_columns = set(PrunedMLPClassifier(random_state=0).fit(X, y).get_support(indices=True))
    assert kept_columns >= {5, 300, 700}
    assert len(kept_columns) <= 12
