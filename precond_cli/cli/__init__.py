"""A file per command: parse, call, report. Heavy imports wait until a command runs."""
