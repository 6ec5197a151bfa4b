"""The Python interface: arrays in memory, computed on the device that holds them."""
