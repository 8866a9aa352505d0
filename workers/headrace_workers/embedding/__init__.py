"""Embeddings, from encoders laid out as sentence-transformers lays them out."""
