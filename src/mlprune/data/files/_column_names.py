"""Generation, deduplication and approximate matching of column names."""

from collections import Counter
from collections.abc import Sequence

from mlprune.data import normalize_text, to_skl2onnx_name


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Add a suffix to each duplicate in `names`, as pandas does: a, a.1, a.2."""
    reserved_names = set(names)
    next_suffixes = Counter[str]()
    unique_names = []
    for name in names:
        unique_name = name
        while name in next_suffixes and unique_name in reserved_names:
            unique_name = f"{name}.{next_suffixes[name]}"
            next_suffixes[name] += 1
        next_suffixes.setdefault(name, 1)
        reserved_names.add(unique_name)
        unique_names.append(unique_name)
    return unique_names


def generate_default_names(column_count: int, expected_names: Sequence[str] | None) -> list[str]:
    """Return names for unnamed columns: `expected_names` if the counts match, else 1, 2, ..."""
    numbered_names = [str(number) for number in range(1, column_count + 1)]
    if expected_names is None or len(expected_names) != column_count:
        return numbered_names
    # A permutation of the numbered names refers to positions, so it must not relabel them.
    if set(expected_names) == set(numbered_names):
        return numbered_names
    return list(expected_names)


def match_name_spellings(names: Sequence[str], reference_names: Sequence[str]) -> list[str]:
    """Replace each of `names` by its spelling in `reference_names`, if it has one.

    Spellings may differ in case, in surrounding whitespace, or by the sanitization of skl2onnx.
    Exact matches take precedence, and each reference name is used at most once.
    """
    name_set = set(names)
    reference_set = set(reference_names)
    unmatched_references = {
        normalize_text(name): name for name in reference_names if name not in name_set
    }
    matched_names = []
    for name in names:
        if name in reference_set:
            matched_names.append(name)
            continue
        key = normalize_text(name)
        if key not in unmatched_references:
            key = normalize_text(to_skl2onnx_name(name))
        matched_names.append(unmatched_references.pop(key, name))
    return matched_names
