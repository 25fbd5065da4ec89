"""Measure the quality of feature selection and unit pruning on public datasets."""
