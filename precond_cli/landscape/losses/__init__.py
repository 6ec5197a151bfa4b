"""What has critical points: a formula, or a small network."""
