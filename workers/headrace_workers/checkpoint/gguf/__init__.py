"""GGUF files, presented as the checkpoints that llama.cpp converted them from."""
