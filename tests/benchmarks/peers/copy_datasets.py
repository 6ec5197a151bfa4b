"""Read each dataset and write arrays of a result's shapes, with no arithmetic."""

import sys

import h5py

with h5py.File(sys.argv[1]) as source, h5py.File(f"{sys.argv[1]}.copy", "w") as target:
    for name, dataset in source.items():
        R, group = dataset[()], target.create_group(name)
        group.update({"P": R, "gamma": R[:, 0], "beta": R[:, 0], "lambda": 1.0, "scale": 1.0})
