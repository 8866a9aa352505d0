"""The `headrace` command and its process supervisor."""
