"""The message with which every importer refuses a model."""


def format_refusal(reason: str, subject: str = "the model") -> str:
    """Return an error message that gives `reason`, and names the alternative to an import."""
    return (
        f"Cannot import {subject}: {reason.removesuffix('.')}. Alternatively, mlprune.distill "
        "trains a small network to imitate any model."
    )
