"""HDF5, which includes NetCDF-4 and MATLAB v7.3."""
