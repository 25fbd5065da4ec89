"""Time the public API of mlprune against the fastest peers."""
