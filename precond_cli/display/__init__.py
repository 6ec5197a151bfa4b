"""Progress bars and pictures, which the commands and `precond_cli.torch` both show."""
