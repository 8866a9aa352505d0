"""The maths of a forward pass."""
