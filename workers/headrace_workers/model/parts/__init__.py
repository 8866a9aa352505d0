"""What layers are made of. A file holds one part: its spec, its loading and its forward pass."""
