"""What operators see: health, metrics and the admin page."""
