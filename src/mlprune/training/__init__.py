"""Solvers, losses and early stopping, for networks and data that are already scaled."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.training._arrays import TrainingArrays
    from mlprune.training._capacity import (
        MIN_CAPACITY_GAIN,
        Capacity,
        choose_run_batch_size,
        choose_sample_count,
        grow_capacity,
        list_capacities,
    )
    from mlprune.training._first_order import compute_learning_rates, create_backprop
    from mlprune.training._knots import compute_knot_positions, create_initial_knots, repeat_inputs
    from mlprune.training._losses import LogLoss, Loss
    from mlprune.training._monitor import (
        DivergenceError,
        TrainingCallback,
        TrainingMonitor,
        TrainingResult,
    )
    from mlprune.training._monotonicity import is_monotonic_activation, make_monotonic
    from mlprune.training._regression_losses import (
        PinballLoss,
        RegressionLoss,
        SquaredError,
        TweedieLoss,
    )
    from mlprune.training._solver_config import (
        SolverConfig,
        choose_batch_size,
        choose_learning_rate,
        choose_max_iter,
        choose_solver,
    )
    from mlprune.training._subsets import ArraySubset
    from mlprune.training._trainer import initialize_network, train_network
    from mlprune.training._whitening import MAX_WHITENING_ROWS, Whitening, can_whiten, remap_inputs
else:
    export_lazily(globals())
