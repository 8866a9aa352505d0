"""The shapes of requests and replies, from which openapi/ is generated."""
