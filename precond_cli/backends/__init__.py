"""The primitives of each device."""
