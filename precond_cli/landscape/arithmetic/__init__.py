"""A graph of operations, the kinds of number that it runs over, and the budget for that work."""
