"""Tables of numbers in text, as np.savetxt, pandas, R and spreadsheets write them.

Every line is a comment, the header or a row, and every column is an index or data. Whatever could
be either is refused. `lines` tells comments from the rest, `header` finds the header and the index,
`read` parses the rows, and `faults` says why it could not. `numbering` finds an index that has no
header to show it.
"""
