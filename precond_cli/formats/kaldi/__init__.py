"""Kaldi's matrices: alone, in an archive of `key matrix` pairs, or listed in a script file."""
