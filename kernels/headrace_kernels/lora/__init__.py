"""Low-rank adapters, of which each row of a step may have its own."""
