"""From the image files in a job to what a vision tower takes. Nothing here imports torch."""
