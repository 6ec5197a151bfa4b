"""What kind a critical point is."""
