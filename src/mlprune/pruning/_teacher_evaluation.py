"""The evaluation of a distilled model: its fidelity to the teacher, and both models' errors."""

from dataclasses import replace

import numpy as np
from scipy.special import logit

from mlprune.network import Activation, Network
from mlprune.preparation import PreparedDataset
from mlprune.pruning._evaluation import score_networks
from mlprune.pruning._held_out import summarize_held_out
from mlprune.pruning._result import Evaluation, Score
from mlprune.pruning.search import Candidate, Scorer
from mlprune.training import LogLoss, TrainingArrays

_MIN_PROBABILITY = 1e-7


def evaluate_against_teacher(
    dataset: PreparedDataset,
    students: dict[str, Candidate],
    teacher_arrays: TrainingArrays,
    true_arrays: TrainingArrays | None,
    row_kind: str,
    split_kind: str,
) -> Evaluation:
    """Score the only network of each of `students` on rows with the teacher's or true targets."""
    n_jobs = dataset.thread_count
    arrays = teacher_arrays if true_arrays is None else true_arrays
    scorer = Scorer(arrays, match_outputs=true_arrays is None)

    def score_student(student: Candidate, scorer: Scorer, arrays: TrainingArrays) -> Score:
        fold = student.networks[0], arrays.select_inputs(student.input_indices)
        column_count = len(set(dataset.model.encoding.input_columns[student.input_indices]))
        return score_networks(scorer, [fold], column_count, student.parameter_count, n_jobs)

    scores = {name: score_student(student, scorer, arrays) for name, student in students.items()}
    if true_arrays is not None:
        # A network that returns its inputs lets the teacher be scored like the others.
        outputs = arrays.loss.to_outputs(teacher_arrays.targets)
        activation: Activation = "identity"
        if isinstance(arrays.loss, LogLoss):
            activation = "softmax" if arrays.loss.is_softmax else "logistic"
            probabilities = outputs.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
            outputs = np.log(probabilities) if arrays.loss.is_softmax else logit(probabilities)
        identity = np.eye(outputs.shape[1], dtype=outputs.dtype)
        network = Network([identity], [0 * identity[0]], [activation])
        fold = network, replace(arrays, inputs=outputs)
        column_count = dataset.raw_data.table.column_count
        scores["teacher"] = score_networks(scorer, [fold], column_count, None, n_jobs)

    pruned = students["pruned"]
    outputs = pruned.networks[0].predict(arrays.inputs[:, pruned.input_indices], n_jobs=n_jobs)
    return Evaluation(
        scores=scores,
        n_rows=len(arrays),
        rows=row_kind,
        split=split_kind,
        against_model=true_arrays is None,
        held_out=summarize_held_out(dataset, arrays, outputs, None),
        fidelity=score_student(pruned, Scorer(teacher_arrays, match_outputs=True), teacher_arrays),
    )
