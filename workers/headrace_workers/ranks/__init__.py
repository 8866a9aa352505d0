"""The processes of a worker whose model is split. Rank 0 leads, and the others follow."""
