"""Norms, activations, gates and copies."""
