"""The primitives of each device, and the choice between devices."""
