"""Logarithmic and power transforms of a column or a target."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlprune.data import BadValueError


@dataclass(frozen=True)
class PowerTransform:
    """A Box-Cox or Yeo-Johnson transform of ``t = (x - offset) / scale``.

    The transform of Box and Cox (1964) is ``(t ** power - 1) / power``, or ``log(t)`` at power 0.
    That of Yeo and Johnson (2000) extends it to all real numbers.
    """

    power: float
    offset: float = 0.0
    scale: float = 1.0
    is_yeo_johnson: bool = False


def apply_power_transforms(transforms: Sequence[PowerTransform], values: np.ndarray) -> np.ndarray:
    """Apply `transforms` to `values` in order. The result is not finite outside their domain."""
    with np.errstate(all="ignore"):
        for transform in transforms:
            scaled_values = (values - transform.offset) / transform.scale
            if transform.is_yeo_johnson:
                negative_branch = -_apply_box_cox(1 - scaled_values, 2 - transform.power)
                positive_branch = _apply_box_cox(1 + scaled_values, transform.power)
                values = np.where(scaled_values < 0, negative_branch, positive_branch)
            else:
                values = _apply_box_cox(scaled_values, transform.power)
    return values


def invert_power_transforms(transforms: Sequence[PowerTransform], values: np.ndarray) -> np.ndarray:
    """Return the numbers that `apply_power_transforms` maps to `values`."""
    with np.errstate(all="ignore"):
        for transform in reversed(transforms):
            scaled_values = _invert_box_cox(values, transform.power)
            if transform.is_yeo_johnson:
                negative_branch = 1 - _invert_box_cox(-values, 2 - transform.power)
                scaled_values = np.where(values < 0, negative_branch, scaled_values - 1)
            values = scaled_values * transform.scale + transform.offset
    return values


def differentiate_power_transforms(
    transforms: Sequence[PowerTransform], values: np.ndarray
) -> np.ndarray:
    """Return the derivative of `apply_power_transforms` at `values`, by the chain rule."""
    derivatives = np.ones_like(values)
    with np.errstate(all="ignore"):
        for index, transform in enumerate(transforms):
            transform_inputs = apply_power_transforms(transforms[:index], values)
            base = (transform_inputs - transform.offset) / transform.scale
            if transform.is_yeo_johnson:
                base = np.where(base < 0, 1 / (1 - base), 1 + base)
            derivatives *= base ** (transform.power - 1) / transform.scale
    return derivatives


def create_domain_error(
    values: np.ndarray, row_index: int, column_label: int | str
) -> BadValueError:
    """Create the error for `values[row_index]`, which is outside the domain of its transform."""
    description = f"{values[row_index]:g}, which its log or power transform is not defined for,"
    return BadValueError(description, row_index, column_label)


def _apply_box_cox(values: np.ndarray, power: float) -> np.ndarray:
    if power == 0:
        return np.log(values)
    return (values**power - 1) / power


def _invert_box_cox(values: np.ndarray, power: float) -> np.ndarray:
    if power == 0:
        return np.exp(values)
    return (power * values + 1) ** (1 / power)
