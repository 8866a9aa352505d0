"""From settings to a warm engine: phases, hardware, the memory plan, and diagnosis."""
