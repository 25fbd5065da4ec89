"""Compare attributions, significance tests and rankings with peers and with ground truth."""
