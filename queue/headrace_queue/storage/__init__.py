"""Files, batches and responses: the only data that is meant to last. See docs/storage.md."""
