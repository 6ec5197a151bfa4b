"""The choice between the back ends, and the opening of a GPU."""
