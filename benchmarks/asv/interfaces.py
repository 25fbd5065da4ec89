"""Track start-up, instruction sets, data frames, files, PyTorch modules, exports and reports."""

import subprocess
from pathlib import Path

import mlprune
from benchmarks import synthetic
from benchmarks.workloads import CLI_COMMAND, SIZES, select_size
from mlprune import _kernels


class StartUp:
    def timeraw_import(self) -> str:
        return "import mlprune"

    def timeraw_first_prediction(self) -> str:
        return "import mlprune; mlprune.Network([[[1.0]]], [[0.0]], ['tanh']).predict([[1.0]])"

    def timeraw_import_estimator(self) -> str:
        return "from mlprune import PrunedMLPRegressor"

    def time_command_help(self) -> None:
        subprocess.check_output([*CLI_COMMAND, "--help"])


class InstructionSets:
    """Time each instruction set in a separate process, because it is selected at import."""

    param_names = ("instruction_set",)
    params = (["avx512", "avx2", "baseline"],)

    def setup(self, instruction_set: str) -> None:
        if instruction_set not in _kernels.instruction_sets:
            raise NotImplementedError  # asv skips the benchmark.

    def timeraw_sensitivity(self, instruction_set: str) -> tuple[str, str]:
        repository_root = str(Path(synthetic.__file__).parents[1])
        setup_code = f"""
        import os, sys
        os.environ["MLPRUNE_SIMD"] = {instruction_set!r}
        sys.path.append({repository_root!r})
        from benchmarks import synthetic
        from mlprune import sensitivity
        network = synthetic.make_network((100, 64, 8))
        X = synthetic.make_inputs(50_000, 100)
        sensitivity(network, X[:8])
        """
        return "sensitivity(network, X)", setup_code


class Frames:
    """Measure calls on a data frame with missing values, a text column and a categorical one."""

    def setup(self) -> None:
        X, self.y = synthetic.make_regression(50_000, 12)
        frame = synthetic.to_frame(X)
        self.frame = frame.assign(
            x0=frame["x0"].where(frame["x6"] < 1.5),
            x7=(frame["x7"] * 5).astype(int).map("level {}".format),
            x8=(frame["x8"] * 2).astype(int).astype("category"),
        )
        self.model = mlprune.MLPRegressor((8,), solver="adam", max_iter=1, random_state=0)
        self.model.fit(self.frame[:1000], self.y[:1000])
        self.one_row = self.frame[:1]
        self.record = self.frame.iloc[0].to_dict()

    def time_encode(self) -> None:
        self.model.encode(self.frame)

    def time_predict(self) -> None:
        self.model.predict(self.frame)

    def time_predict_one_row(self) -> None:
        self.model.predict(self.one_row)

    def time_predict_dict(self) -> None:
        self.model.predict(self.record)

    def time_sensitivity(self) -> None:
        mlprune.sensitivity(self.model, self.frame)

    def time_fit_one_epoch(self) -> None:
        self.model.fit(self.frame, self.y)

    def peakmem_fit_one_epoch(self) -> None:
        self.time_fit_one_epoch()


class Files:
    """Measure `sensitivity` on files, which `setup_cache` writes to asv's working directory."""

    param_names = ("suffix",)
    params = ([".csv", ".parquet", ".npy"],)

    def setup_cache(self) -> None:
        for suffix in self.params[0]:
            synthetic.write_table(Path(f"rows{suffix}"), synthetic.make_inputs(200_000, 10))

    def setup(self, suffix: str) -> None:
        self.network = synthetic.make_network((10, 16, 1))

    def time_sensitivity(self, suffix: str) -> None:
        mlprune.sensitivity(self.network, f"rows{suffix}")

    def peakmem_sensitivity(self, suffix: str) -> None:
        self.time_sensitivity(suffix)


class Modules:
    """Measure calls on a transformer encoder layer. These are skipped without PyTorch."""

    def setup(self) -> None:
        try:
            import torch
        except ImportError:
            raise NotImplementedError from None
        torch.manual_seed(0)
        self.module = torch.nn.TransformerEncoderLayer(
            d_model=64, nhead=4, dim_feedforward=512, batch_first=True
        )
        self.tokens = torch.randn(512, 16, 64)

    def time_prune_module(self) -> None:
        mlprune.prune_module(self.module, self.tokens, keep=0.5)

    def peakmem_prune_module(self) -> None:
        self.time_prune_module()

    def track_change(self) -> float:
        return mlprune.prune_module(self.module, self.tokens, keep=0.5).change

    def time_sensitivity(self) -> None:
        mlprune.sensitivity(
            self.module, self.tokens, forward=lambda module, batch: module(batch)[:, 0, :4]
        )


class Heads:
    """Time the pruning of heads and units in a small GPT-2. These need Transformers."""

    param_names = ("size",)
    params = (list(SIZES),)
    timeout = 300

    def setup(self, size: str) -> None:
        try:
            import torch
            from transformers import GPT2Config, GPT2Model
        except ImportError:
            raise NotImplementedError from None
        torch.manual_seed(0)
        layer_count = select_size(size, small=1, usual=3)
        config = GPT2Config(n_embd=64, n_layer=layer_count, n_head=4, vocab_size=100)
        self.module = GPT2Model(config)
        self.batches = torch.randint(100, (256, 16)).split(32)

    def time_prune_heads(self, size: str) -> None:
        mlprune.prune_module(self.module, self.batches, max_flops=0.5, follow_config=False)


class Budgets:
    """Time a fit under size and feature-cost constraints, and a quantized C export."""

    timeout = 300

    def setup(self) -> None:
        self.X, self.y = synthetic.make_regression(1000, 8)

    def time_fit_within_size_and_price(self) -> None:
        estimator = mlprune.PrunedMLPRegressor(
            max_iter=10, random_state=0, max_parameters=100, feature_costs={0: 3}, max_cost=6
        )
        estimator.fit(self.X, self.y)

    def time_integer_export(self) -> None:
        mlprune.to_c(synthetic.make_network((8, 32, 8, 1)), "model.c", dtype="int8", X=self.X)


class Results:
    """Measure the report, serialization and command-line prediction of a fitted model."""

    timeout = 300

    def setup_cache(self) -> mlprune.PrunedMLPRegressor:
        X, y = synthetic.make_regression(2000, 10)
        model = mlprune.PrunedMLPRegressor(max_iter=10, random_state=0)
        model.fit(synthetic.to_frame(X), y)
        mlprune.save(model, "model.npz")
        synthetic.write_table(Path("new.csv"), X)
        return model

    def time_report(self, model: mlprune.PrunedMLPRegressor) -> None:
        from mlprune.report import write_report

        write_report(model.result_, "report.html")

    def peakmem_report(self, model: mlprune.PrunedMLPRegressor) -> None:
        self.time_report(model)

    def time_save_and_load(self, model: mlprune.PrunedMLPRegressor) -> None:
        mlprune.save(model, "copy.npz")
        mlprune.load("copy.npz")

    def time_command_predict(self, model: mlprune.PrunedMLPRegressor) -> None:
        subprocess.check_output([*CLI_COMMAND, "predict", "model.npz", "new.csv"])
