"""The kinds of number that a graph runs over."""
