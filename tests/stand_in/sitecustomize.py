"""Python runs this at start-up, so that a command's process finds the stand-in's libraries."""

import ctypes

from fake_libraries import Library

ctypes.CDLL = Library
