"""What tests and benchmarks share. It imports neither, and they do not import each other."""
