"""Running batches: any gateway takes one under a lease, and another takes over if it dies."""
