"""Token ids in, token ids out: scheduling, the KV cache and sampling. Knows no text or Redis."""
