"""OpenAI's routes. Each turns a request into jobs, and their entries into a reply."""
