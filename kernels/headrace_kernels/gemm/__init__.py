"""Activations times weights, packed or dense."""
