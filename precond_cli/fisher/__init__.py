"""The preconditioner, its verification and its spectra. No I/O."""
