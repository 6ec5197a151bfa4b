"""Array files: addresses, a module per format, and atomic writing."""
