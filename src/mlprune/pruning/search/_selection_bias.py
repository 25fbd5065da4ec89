"""The optimism of a validation error, when the validation rows have also selected the columns."""

from math import exp, lgamma, pi, sqrt

from scipy.special import ndtri


def compute_log_subset_count(selected_count: int, available_count: int) -> float:
    """Compute the logarithm of the number of ways to select the columns, or 0 if there is none."""
    if not 0 < selected_count < available_count:
        return 0.0
    excluded_count = available_count - selected_count
    return lgamma(available_count + 1) - lgamma(selected_count + 1) - lgamma(excluded_count + 1)


def compute_selection_bias_nats(selected_count: int, available_count: int) -> float:
    """Compute the log-likelihood that the best of `available_count` noise columns seem to gain.

    It is the gain of `selected_count` of them on the rows that selected them, minus that on others.
    """
    if not 0 < selected_count < available_count:
        return 0.0
    log_subset_count = compute_log_subset_count(selected_count, available_count)
    small_subset_bias = 2 * (log_subset_count - selected_count)

    # If most columns are selected, no one of them stands out, but their small excesses add up.
    selected_fraction = selected_count / available_count
    threshold = -ndtri(selected_fraction / 2)
    density = exp(-(threshold**2) / 2) / sqrt(2 * pi)
    excess_variance = 2 * threshold * density / selected_fraction
    large_subset_bias = selected_count * excess_variance**2 / (2 + 2 * excess_variance)
    return max(small_subset_bias, float(large_subset_bias))
