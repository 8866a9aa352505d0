"""The HTTP face of Headrace: OpenAI's API in, queue jobs out. Never imports torch."""
