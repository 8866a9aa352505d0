"""The worker: checkpoints, model, engine, text, and the loop that joins them to the queue."""
