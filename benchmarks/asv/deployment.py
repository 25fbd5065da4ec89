"""Track distillation, exports, drift checks, warm starts and the comparison of models."""

import copy

import numpy as np

import mlprune
from benchmarks import synthetic
from benchmarks.workloads import SIZES, run_cli_in_process, select_size

_COLUMN_COUNT = 10


class Distillation:
    param_names = ("size",)
    params = (list(SIZES),)
    timeout = 300

    def setup(self, size: str) -> None:
        self.X, _ = synthetic.make_regression(select_size(size, 500, 5000), _COLUMN_COUNT)
        self.teacher = synthetic.make_network((_COLUMN_COUNT, 32, 1))

    def time_distill(self, size: str) -> None:
        mlprune.distill(self.teacher.predict, self.X, max_parameters=200, max_iter=10)


class Scoring:
    """Time the uses of a fitted model of about 1,000 parameters."""

    param_names = ("size",)
    params = (list(SIZES),)
    timeout = 300

    def setup(self, size: str) -> None:
        X, self.y = synthetic.make_regression(select_size(size, 1000, 100_000), _COLUMN_COUNT)
        self.rows = synthetic.to_frame(X)
        self.model = mlprune.MLPRegressor((32, 18), max_iter=2, random_state=0)
        self.model.fit(self.rows[:5000], self.y[:5000])
        mlprune.save(self.model, "scoring.npz")
        self.rows.assign(key=np.arange(len(X)), target=self.y).to_parquet("scoring.parquet")

    def time_predict(self, size: str) -> None:
        self.model.predict(self.rows)

    def time_sql_in_duckdb(self, size: str) -> None:
        import duckdb

        database = duckdb.connect()
        database.register("data", self.rows)
        database.sql(mlprune.to_sql(self.model)).fetchnumpy()

    def time_onnx_export_and_run(self, size: str) -> None:
        import onnxruntime

        mlprune.to_onnx(self.model, "scoring.onnx")
        onnxruntime.InferenceSession("scoring.onnx").run(None, {"input": self.rows.to_numpy()})

    def time_detect_drift(self, size: str) -> None:
        mlprune.detect_drift(self.model, self.rows)

    def time_warm_start(self, size: str) -> None:
        copy.deepcopy(self.model).set_params(warm_start=True).fit(self.rows, self.y)

    def time_command_predict_strict(self, size: str) -> None:
        flags = ["--keep-columns=key", "--strict", "--force", "--out=out.pq"]
        run_cli_in_process("predict", "scoring.npz", "scoring.parquet", *flags)

    def time_command_evaluate(self, size: str) -> None:
        run_cli_in_process("evaluate", "scoring.npz", "scoring.parquet", "--target=target")

    def time_command_export_sql(self, size: str) -> None:
        run_cli_in_process("export", "scoring.npz", "--force", "--out=scoring.sql")
