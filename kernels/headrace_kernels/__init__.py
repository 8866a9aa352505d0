"""CUDA kernels, their compiler, and the torch references that define what they compute."""
