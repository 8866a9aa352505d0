"""A model's files, read into Headrace's own terms. No format is known outside this package."""
