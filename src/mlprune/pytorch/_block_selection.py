"""Which blocks may be pruned, given the user's exclusions and any Hugging Face config."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from mlprune._utils import Diagnostic, create_diagnostic
from mlprune.pytorch._blocks import Block, ExclusionReasons, build_exclusion_reasons
from mlprune.pytorch._calibration import Calibration
from mlprune.pytorch._config_fields import ConfigField, find_config_fields
from mlprune.pytorch._result import format_exclusion_reasons


def find_excluded_tensors(module: nn.Module, patterns: Sequence[str]) -> set[str]:
    """Return the names of the parameters that match a pattern, or that a matching layer owns."""
    names = [name for name, _ in module.named_parameters(remove_duplicate=False)]
    excluded_names = set()
    for pattern in patterns:
        matches = [
            name
            for name in names
            if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        ]
        if not matches:
            raise ValueError(
                f"exclude has {pattern!r}, which matches no layer. The layers have full names such "
                f"as {names[len(names) // 2].rpartition('.')[0]!r}, and * matches any text."
            )
        excluded_names.update(matches)
    excluded_ids = {id(module.get_parameter(name)) for name in excluded_names}
    return {name for name in names if id(module.get_parameter(name)) in excluded_ids}


class BlockSelection:
    """Tracks the blocks that can be pruned, and the reason for every other dense layer.

    Attributes
    ----------
    blocks : those that can be pruned.
    unconstrained_blocks : those that could be if no config had to state their widths.
    """

    def __init__(
        self,
        module: nn.Module,
        blocks: Sequence[Block],
        reasons: ExclusionReasons,
        follow_config: bool,
        excluded_tensors: set[str],
    ) -> None:
        self.blocks = list(blocks)
        self.unconstrained_blocks = list(blocks)
        self.reasons = reasons
        self.config_fields: list[ConfigField] = []
        self.has_config = False
        if follow_config:
            self.config_fields, unmatched_blocks = find_config_fields(module, blocks)
            self.has_config = bool(self.config_fields or unmatched_blocks)
            self._remove_blocks(unmatched_blocks, create_diagnostic("no_config_field"))
        excluded_blocks = [
            block
            for block in blocks
            if any(name in excluded_tensors for name, _ in block.unit_indices_by_axis)
        ]
        self._exclude_blocks(excluded_blocks, create_diagnostic("excluded_layer"))

    def exclude_uncalibrated_blocks(self, calibration: Calibration) -> None:
        """Exclude the blocks that have no ranking, or raise ValueError if the data is too small."""
        self._exclude_blocks(calibration.gradient_free_blocks, create_diagnostic("no_gradient"))
        # A layer after a pooling step has far fewer rows, which need not stop the others.
        max_row_count = max(calibration.row_counts[block] for block in self.blocks)
        for block, row_count in calibration.row_counts.items():
            if block in calibration.rankings or block in calibration.gradient_free_blocks:
                continue
            if row_count == max_row_count and block in self.blocks:
                raise ValueError(
                    f"Too few rows: {block.producers[0].name} has {block.input_count:,} units, but "
                    f"batches provides only {row_count:,} rows, excluding padding and validation "
                    "rows. More rows than units are required, and ten times as many are "
                    "recommended."
                )
            self._exclude_blocks(
                [block], create_diagnostic("too_few_layer_rows", row_count=row_count)
            )

    def _remove_blocks(self, blocks: Sequence[Block], reason: Diagnostic) -> None:
        self.reasons |= build_exclusion_reasons(blocks, reason)
        self.blocks = [block for block in self.blocks if block not in blocks]

    def _exclude_blocks(self, blocks: Sequence[Block], reason: Diagnostic) -> None:
        """Exclude `blocks` and any that share their config fields. Some block must remain."""
        for field in list(self.config_fields):
            if any(block in blocks for block in field.blocks):
                self.config_fields.remove(field)
                self._remove_blocks(field.blocks, create_diagnostic("shared_config_field"))
        self._remove_blocks(blocks, reason)
        self.unconstrained_blocks = [
            block for block in self.unconstrained_blocks if block not in blocks
        ]
        if self.blocks:
            return
        lines = format_exclusion_reasons(self.reasons) or ["The forward pass calls no dense layer."]
        if self.unconstrained_blocks:
            lines.append("With follow_config=False, some of these layers could be pruned.")
        raise ValueError("\n".join(["The module has nothing to prune.", *lines]))
