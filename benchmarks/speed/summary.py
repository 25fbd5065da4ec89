"""Time mlprune against its peers on each case, and collect the speed ratios for the summary."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.reporting import format_target_status, is_installed, print_row, print_table
from benchmarks.speed.cases import Case
from benchmarks.speed.roofline import measure_read_seconds
from benchmarks.timing import Call, VariantSweeps, select_fastest_variant, time_interleaved

_TOLERANCES = {"float32": 2e-3, "float64": 1e-8}

VariantFactory = Callable[..., VariantSweeps]


@dataclass(frozen=True)
class SpeedTarget:
    """A row of the summary, with lower bounds on the ratio of a peer's time to mlprune's.

    The time is that of the fastest of `peer_names`. `mean_ratio` bounds the geometric mean over
    the cases, and `worst_ratio` the minimum.
    """

    workload: str
    reference: str
    mean_ratio: float
    worst_ratio: float | None = None
    peer_names: tuple[str, ...] = ()


class CaseRatio(NamedTuple):
    """The speed ratio of one case, and whether its target would need to exceed the roofline."""

    ratio: float
    case_label: str
    target_exceeds_roofline: bool


class SpeedSummary:
    """Collect the speed ratios, skipped targets and result mismatches of a run."""

    def __init__(self, peak_flop_rates: Mapping[str, float], round_count: int) -> None:
        self.peak_flop_rates = peak_flop_rates
        self.round_count = round_count
        self.mismatches: list[str] = []
        self._ratios: dict[SpeedTarget, list[CaseRatio]] = defaultdict(list)
        self._skip_reasons: dict[SpeedTarget, str] = {}

    def record_ratio(
        self,
        target: SpeedTarget,
        case_label: str,
        ratio: float,
        target_exceeds_roofline: bool = False,
    ) -> None:
        """Record the ratio of the peer's time to mlprune's, for one case of `target`."""
        self._ratios[target].append(
            CaseRatio(
                ratio=ratio, case_label=case_label, target_exceeds_roofline=target_exceeds_roofline
            )
        )

    def record_skip(self, target: SpeedTarget, reason: str) -> None:
        """Record that `target`, or some of its peers, could not be measured."""
        self._skip_reasons[target] = reason
        self._ratios.setdefault(target, [])

    def check_agreement(
        self, label: str, mlprune_result: ArrayLike, peer_result: ArrayLike, tolerance: float
    ) -> None:
        """Record a mismatch if the results' relative difference is NaN or exceeds `tolerance`."""
        expected = np.ravel(mlprune_result)
        difference = np.linalg.norm(expected - np.ravel(peer_result)) / np.linalg.norm(expected)
        if not difference <= tolerance:
            self.mismatches.append(
                f"{label}: the relative difference from mlprune's result is {difference:.2g}, "
                f"with tolerance={tolerance:g}"
            )

    def print_report(self) -> None:
        """Print a row for each target, followed by the mismatches."""
        print_table(
            "Summary",
            [
                "Workload",
                "Relative to",
                "Geometric mean",
                "Target",
                "Worst",
                "Target",
                "Worst case",
                "Cases where the mean target exceeds the roofline",
                "Met",
                "Skipped",
            ],
        )
        for target, case_ratios in self._ratios.items():
            self._print_target_row(target, case_ratios)
        for mismatch in self.mismatches:
            print(f"\n**{mismatch}**")

    def _print_target_row(self, target: SpeedTarget, case_ratios: list[CaseRatio]) -> None:
        labels = [target.workload, target.reference]
        worst_target = "" if target.worst_ratio is None else target.worst_ratio
        skip_reason = self._skip_reasons.get(target, "")
        if not case_ratios:
            print_row(*labels, "", target.mean_ratio, "", worst_target, "", "", "", skip_reason)
            return
        mean_ratio = geometric_mean(case.ratio for case in case_ratios)
        worst_case = min(case_ratios)
        infeasible_cases = [case for case in case_ratios if case.target_exceeds_roofline]
        is_mean_met = mean_ratio >= target.mean_ratio
        is_worst_met = target.worst_ratio is None or worst_case.ratio >= target.worst_ratio
        print_row(
            *labels,
            mean_ratio,
            target.mean_ratio,
            worst_case.ratio,
            worst_target,
            worst_case.case_label,
            f"{len(infeasible_cases)} of {len(case_ratios)}",
            format_target_status(is_mean_met and is_worst_met),
            skip_reason,
        )


class PeerComparison:
    """Time one workload against the installed peers, and print a table with a row for each case.

    The keys of `peers` are the names of the modules that they need.
    """

    def __init__(
        self,
        summary: SpeedSummary,
        targets: Sequence[SpeedTarget],
        peers: Mapping[str, VariantFactory],
    ) -> None:
        self.summary = summary
        self.peers = {
            name: factory for name, factory in peers.items() if is_installed(name.split(".")[0])
        }
        for target in targets:
            missing_names = [name for name in target.peer_names if name not in self.peers]
            if missing_names:
                summary.record_skip(target, f"not installed: {', '.join(missing_names)}")
        self.targets = [target for target in targets if self.peers.keys() & target.peer_names]
        if self.peers:
            time_headers = [f"{name}, ms" for name in ("mlprune", *self.peers)]
            ratio_headers = [
                f"{target.reference}: ratio (roofline fraction for {target.mean_ratio:g}×)"
                for target in self.targets
            ]
            print_table(
                targets[0].workload,
                ["Network", "Rows", *time_headers, "Roofline fraction", *ratio_headers],
            )

    def run_case(
        self,
        case: Case,
        *,
        row_count: int,
        flops: float,
        mlprune_call: Call,
        peer_arguments: Sequence[object],
        to_comparable: Callable[[Any], ArrayLike] = np.asarray,
        tolerance: float | None = None,
        input_array: np.ndarray | None = None,
    ) -> None:
        """Time `mlprune_call` against each peer's fastest variant, and compare their results.

        Each peer's factory is called with `peer_arguments`. `to_comparable` converts a result to
        the numbers that must agree within `tolerance`, whose default depends on the dtype. The
        roofline is the time for `flops` at the peak rate, or for reading `input_array` if longer.
        """
        if not self.peers:
            return
        mlprune_call()  # Warm up before timing.
        peer_calls = {
            name: select_fastest_variant(make_variants(*peer_arguments))
            for name, make_variants in self.peers.items()
        }
        seconds, results = time_interleaved(
            {"mlprune": mlprune_call} | peer_calls, self.summary.round_count
        )
        if tolerance is None:
            tolerance = _TOLERANCES[case.dtype]
        mlprune_result = to_comparable(results["mlprune"])
        for name in peer_calls:
            peer_result = to_comparable(results[name])
            self.summary.check_agreement(
                f"{name} on {case}", mlprune_result, peer_result, tolerance
            )

        roofline_seconds = flops / self.summary.peak_flop_rates[case.dtype]
        if input_array is not None:
            roofline_seconds = max(roofline_seconds, measure_read_seconds(input_array))
        roofline_fraction = roofline_seconds / seconds["mlprune"]
        ratio_cells = []
        for target in self.targets:
            peer_seconds = min(seconds[name] for name in target.peer_names if name in seconds)
            ratio = peer_seconds / seconds["mlprune"]
            required_fraction = roofline_fraction * target.mean_ratio / ratio
            exceeds_roofline = required_fraction > 1
            self.summary.record_ratio(
                target, f"{case}, {row_count:,} rows", ratio, exceeds_roofline
            )
            remark = ", exceeds the roofline" if exceeds_roofline else ""
            ratio_cells.append(f"{ratio:.3g} ({required_fraction:.0%}{remark})")
        milliseconds = [1e3 * duration for duration in seconds.values()]
        print_row(case, f"{row_count:,}", *milliseconds, f"{roofline_fraction:.0%}", *ratio_cells)
