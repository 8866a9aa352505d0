"""The most that one request may ask. Each is above real use; docs/api.md states them."""

BODY_BYTES = 16 << 20
NESTING = 64
CHOICES = 128
PROMPTS = 2048  # times n
QUEUED_BYTES = 64 << 20  # the prompts times n, as each choice is a job with its own copy
MESSAGES = 10_000
STOP_STRINGS = 32
STOP_CHARACTERS = 1024
LOGIT_BIASES = 4096
ALTERNATIVES = 20
TOOLS = 128

UNREAD_ENTRIES = 4096  # that may pile up behind a client which has stopped reading

FILE_BYTES = 200 << 20
BATCH_LINES = 50_000
