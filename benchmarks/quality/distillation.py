"""Distill gradient boosting models, and compare with a LightGBM student of the same size."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

import mlprune
from benchmarks.datasets import Dataset
from benchmarks.quality.boosting import encode_for_trees, fit_catboost, fit_lightgbm
from benchmarks.quality.comparisons import SummaryRow
from benchmarks.reporting import print_row, print_table
from benchmarks.timing import measure_cpu_time

_PARAMETER_COUNT = 2000
_LEAF_COUNTS = (4, 16, 64)
_LEARNING_RATES = (0.15, 0.4, 0.8)
_TEACHER_FITTERS = {"CatBoost": fit_catboost, "LightGBM": fit_lightgbm}


class _RecordingTeacher:
    """Forwards to a model, and keeps the rows with which it is queried."""

    def __init__(self, model: Any, is_classifier: bool) -> None:
        self.batches: list[pd.DataFrame] = []
        self.query = model.predict_proba if is_classifier else model.predict
        if is_classifier:
            self.classes_ = np.asarray(model.classes_)
            self.predict_proba = self.predict

    def predict(self, rows: pd.DataFrame) -> np.ndarray:
        self.batches.append(rows)
        return self.query(rows)


def compare_students(datasets: Sequence[Dataset], seed_count: int | None) -> Iterator[SummaryRow]:
    """Distill each default teacher into 2,000 parameters, with the training rows and labels."""
    print_table(
        "Distillation",
        [
            "Dataset",
            "Teacher",
            "Parameters",
            "Loss / teacher",
            "Loss / LightGBM student",
            "Bytes / CatBoost",
            "CPU seconds",
        ],
    )
    ratios = defaultdict(list)
    for dataset, (name, fit_teacher) in product(datasets, _TEACHER_FITTERS.items()):
        X, X_test = encode_for_trees(dataset)
        dataset = replace(dataset, X=X, X_test=X_test)
        model = fit_teacher(dataset, X)
        teacher = _RecordingTeacher(model, dataset.is_classification)
        result, seconds = measure_cpu_time(
            mlprune.distill, teacher, X, dataset.y, max_parameters=_PARAMETER_COUNT
        )
        loss = dataset.compute_test_loss(result.model.to_estimator())
        teacher_ratio = dataset.compute_loss_ratio(loss, dataset.compute_test_loss(model))
        student_ratio = dataset.compute_loss_ratio(loss, _tune_tree_student(dataset, teacher))
        ratios["teacher"].append(teacher_ratio)
        ratios["student"].append(student_ratio)
        byte_ratio = ""
        if name == "CatBoost":
            byte_ratio = _compare_file_sizes(result.model, model)
            ratios["bytes"].append(byte_ratio)
        parameter_count = result.model.n_parameters
        print_row(
            dataset.name, name, parameter_count, teacher_ratio, student_ratio, byte_ratio, seconds
        )

    yield SummaryRow("test loss", "the teacher", geometric_mean(ratios["teacher"]), 1.0)
    yield SummaryRow("test loss, worst case", "the teacher", max(ratios["teacher"]), 1.06)
    yield SummaryRow("test loss", "a LightGBM student", geometric_mean(ratios["student"]), 0.93)
    yield SummaryRow("saved bytes", "CatBoost", geometric_mean(ratios["bytes"]), 1 / 30)


def _compare_file_sizes(model: mlprune.Model, catboost_model: Any) -> float:
    with tempfile.TemporaryDirectory() as directory:
        student_path = Path(directory, "student.npz")
        teacher_path = Path(directory, "teacher.cbm")
        mlprune.save(model, student_path)
        catboost_model.save_model(str(teacher_path))
        return student_path.stat().st_size / teacher_path.stat().st_size


def _tune_tree_student(dataset: Dataset, teacher: _RecordingTeacher) -> float:
    """Return the lowest test loss of LightGBM students, trained on the teacher's recorded rows."""
    import lightgbm

    rows = pd.concat(teacher.batches)
    targets = teacher.query(rows)
    output_count = targets.shape[1] if targets.ndim == 2 and targets.shape[1] > 2 else 1

    def compute_softmax_derivatives(logits: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        probabilities = softmax(logits, axis=1)
        return probabilities - targets, 2 * probabilities * (1 - probabilities) + 1e-3

    def to_probabilities(logits: np.ndarray) -> np.ndarray:
        if output_count > 1:
            return softmax(logits, axis=1)
        return np.column_stack([expit(-logits), expit(logits)])

    params = {"verbose": -1, "objective": "regression"}
    labels = targets
    if dataset.is_classification:
        params["objective"] = "cross_entropy"
        labels = targets[:, -1]
    if output_count > 1:
        # LightGBM's own multiclass objective takes no soft labels.
        params |= {"objective": compute_softmax_derivatives, "num_class": output_count}
    training_set = lightgbm.Dataset(rows, labels)
    losses = []
    for leaf_count, learning_rate in product(_LEAF_COUNTS, _LEARNING_RATES):
        round_count = _PARAMETER_COUNT // (output_count * (2 * leaf_count - 1))
        if round_count == 0:
            continue
        params |= {"num_leaves": leaf_count, "learning_rate": learning_rate}
        booster = lightgbm.train(params, training_set, round_count)
        outputs = booster.predict(dataset.X_test, raw_score=True)
        student = SimpleNamespace(
            classes_=getattr(teacher, "classes_", None),
            predict=lambda _, outputs=outputs: outputs,
            predict_proba=lambda _, outputs=outputs: to_probabilities(outputs),
        )
        losses.append(dataset.compute_test_loss(student))
    return min(losses)
