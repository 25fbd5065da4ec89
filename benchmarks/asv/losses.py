"""Track a short search under each loss, and under monotonic constraints."""

import numpy as np

import mlprune
from benchmarks import synthetic
from benchmarks.workloads import SIZES, run_cli_in_process, select_size

_MAX_ITER = 10
# The parameters of the estimator, and the equivalent flags.
_OPTIONS_BY_CASE = {
    "squared_error": ({}, []),
    "poisson": ({"loss": "poisson", "exposure": "years"}, ["--loss=poisson", "--exposure=years"]),
    "gamma": ({"loss": "gamma"}, ["--loss=gamma"]),
    "tweedie": ({"loss": "tweedie"}, ["--loss=tweedie"]),
    "quantile": (
        {"loss": "quantile", "quantile": (0.05, 0.95)},
        ["--loss=quantile", "--quantile=0.05,0.95"],
    ),
    "monotonic": ({"monotonic_cst": {"x3": 1}}, ["--monotonic-cst=x3=1"]),
}


class Losses:
    param_names = ("case", "size")
    params = (list(_OPTIONS_BY_CASE), list(SIZES))
    timeout = 300

    def setup(self, case: str, size: str) -> None:
        X, y = synthetic.make_regression(select_size(size, 500, 10_000), 10)
        self.X = synthetic.to_frame(X).assign(years=1 + X[:, -1] ** 2)
        self.y = np.exp(y / 10)
        self.X.assign(y=self.y).to_parquet("losses.parquet")

    def time_fit(self, case: str, size: str) -> None:
        parameters, _ = _OPTIONS_BY_CASE[case]
        estimator = mlprune.PrunedMLPRegressor(max_iter=_MAX_ITER, random_state=0, **parameters)
        estimator.fit(self.X, self.y)

    def time_command_fit(self, case: str, size: str) -> None:
        _, flags = _OPTIONS_BY_CASE[case]
        output_flags = ["--out=losses", "--force"]
        run_cli_in_process(
            "fit", "losses.parquet", "--target=y", f"--max-iter={_MAX_ITER}", *flags, *output_flags
        )
