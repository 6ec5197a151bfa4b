"""What the formats share: bytes in files and pipes, layouts of values, and atomic writing."""
