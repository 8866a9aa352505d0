"""A stand-in for Redis on one machine: the queue's few commands, in memory, on loopback."""
