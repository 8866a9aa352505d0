"""What each layer keeps of a sequence, and who holds which block. Nothing here imports torch."""
