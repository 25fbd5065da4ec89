"""Track the time and memory of training and pruning, and the quality of the pruned models."""

import numpy as np
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.model_selection import train_test_split

from benchmarks import synthetic
from benchmarks.interpolative_decomposition import compute_pruning_errors, prune_hidden_units
from benchmarks.simulated_cores import trace_fit
from mlprune import MLPRegressor, PrunedMLPClassifier, PrunedMLPRegressor, prune

_SHORT_MAX_ITER = 10  # A tenth of the default budget of each training run in the search.

Metrics = dict[str, float]


class Training:
    param_names = ("solver",)
    params = (["adam", "sgd", "lbfgs", "lm"],)

    def setup(self, solver: str) -> None:
        self.X, self.y = synthetic.make_regression(8000, 20)
        self.model = MLPRegressor(solver=solver, max_iter=10, early_stopping=False, random_state=0)

    def time_fit(self, solver: str) -> None:
        self.model.fit(self.X, self.y)

    def peakmem_fit(self, solver: str) -> None:
        self.time_fit(solver)


class AdamThreads:
    param_names = ("n_jobs",)
    params = ([1, 2],)

    def setup(self, n_jobs: int) -> None:
        self.X, self.y = synthetic.make_regression(8000, 100)
        self.model = MLPRegressor((128, 64), max_iter=10, early_stopping=False, n_jobs=n_jobs)

    def time_fit(self, n_jobs: int) -> None:
        self.model.fit(self.X, self.y)


class Search:
    param_names = ("n_jobs",)
    params = ([1, 2],)

    def setup(self, n_jobs: int) -> None:
        self.X, self.y = synthetic.make_regression(2000, 10)
        self.model = MLPRegressor((32, 16), max_iter=20, random_state=0).fit(self.X, self.y)

    def time_search(self, n_jobs: int) -> None:
        estimator = PrunedMLPRegressor(max_iter=_SHORT_MAX_ITER, random_state=0, n_jobs=n_jobs)
        estimator.fit(self.X, self.y)

    def time_prune_without_training(self, n_jobs: int) -> None:
        prune(self.model, self.X, retrain=False, n_jobs=n_jobs)


class WholeFit:
    timeout = 300

    def setup(self) -> None:
        self.X, self.y = synthetic.make_regression(3000, 12)

    def time_fit(self) -> None:
        PrunedMLPRegressor(random_state=0).fit(self.X, self.y)

    def peakmem_fit(self) -> None:
        PrunedMLPRegressor(max_iter=_SHORT_MAX_ITER, random_state=0).fit(self.X, self.y)


class Parallelism:
    def track_simulated_time_on_16_cores(self) -> float:
        """Return the simulated time of a fit on 16 cores, over its time on one."""
        X, y = synthetic.make_regression(1000, 10)
        trace = trace_fit(PrunedMLPRegressor(random_state=0), X, y)
        return trace.simulate_seconds(16) / trace.simulate_seconds(1)


class WideTable:
    def setup(self) -> None:
        self.X, self.y, _ = synthetic.make_sparse_regression(200, 3000)

    def time_fit(self) -> None:
        PrunedMLPRegressor(max_iter=_SHORT_MAX_ITER, random_state=0).fit(self.X, self.y)

    def peakmem_fit(self) -> None:
        self.time_fit()


class WideLayer:
    def setup(self) -> None:
        self.network = synthetic.make_network((64, 1200, 4), "relu")
        self.X = synthetic.make_inputs(4000, 64)

    def time_cut_without_training(self) -> None:
        prune_hidden_units(self.network, self.X, unit_count=300)


class Quality:
    """Track the error and size of models fitted with default parameters. Lower is better."""

    param_names = ("table",)
    params = (["friedman", "breast_cancer", "digits"],)
    timeout = 600

    def setup_cache(self) -> dict[str, Metrics]:
        datasets = {
            "friedman": synthetic.make_regression(2000, 12),
            "breast_cancer": load_breast_cancer(return_X_y=True),
            "digits": load_digits(n_class=3, return_X_y=True),
        }
        return {name: _evaluate_default_fit(X, y) for name, (X, y) in datasets.items()}

    def track_test_error(self, metrics: dict[str, Metrics], table: str) -> float:
        return metrics[table]["error"]

    def track_columns_kept(self, metrics: dict[str, Metrics], table: str) -> float:
        return metrics[table]["columns"]

    def track_parameters(self, metrics: dict[str, Metrics], table: str) -> float:
        return metrics[table]["parameters"]


def _evaluate_default_fit(X: np.ndarray, y: np.ndarray) -> Metrics:
    """Fit a default pruning estimator, and return its test error and size.

    For classification, the error is the square root of the Brier score, which is less sensitive
    to a single misclassified row than the error rate is.
    """
    X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
    if y.dtype.kind == "f":
        model = PrunedMLPRegressor(random_state=0).fit(X_train, y_train)
        residuals = (model.predict(X_test) - y_test) / y_train.std()
    else:
        model = PrunedMLPClassifier(random_state=0).fit(X_train, y_train)
        one_hot_targets = y_test[:, None] == model.classes_
        residuals = model.predict_proba(X_test) - one_hot_targets
    return {
        "error": float(np.linalg.norm(residuals) / np.sqrt(len(residuals))),
        "columns": int(model.get_support().sum()),
        "parameters": model.model_.n_parameters,
    }


class Units:
    param_names = ("activation",)
    params = (["relu", "tanh"],)

    def track_error_over_pivoted_qr(self, activation: str) -> float:
        network = synthetic.make_network((8, 128, 2), activation, "float64")
        X, X_test = np.split(synthetic.make_inputs(4000, 8, "float64"), 2)
        mlprune_error, qr_error = compute_pruning_errors(network, X, X_test, unit_count=16)
        return mlprune_error / qr_error
