"""A dump from `record` holds both of `update`'s inputs."""

import shlex

from precond_cli.errors import InputError
from precond_cli.formats.addresses import parse_address
from precond_cli.formats.inputs import open_arrays
from precond_cli.formats.result_file import RECORDED_BY
from precond_cli.formats.storage.targets import is_stream


def sides_of_dump(text: str) -> tuple[str, str]:
    """The addresses of the inputs and of the gradients, for DUMP or DUMP:LAYERS."""
    address = parse_address(text)
    if is_stream(address.path):
        hint = "give GRADIENTS too, or save the dump to a file"
        raise InputError("a pipe cannot be read twice, as inputs and as gradients", hint=hint)
    whole_file = str(address._replace(pattern=None))
    # Notices are dropped here, since the job opens the file again.
    with open_arrays(whole_file, notify=lambda notice: None) as arrays:
        is_recorded = RECORDED_BY in next(arrays).settings
    if not is_recorded:
        example = shlex.join([f"{address.path}:*.input", f"{address.path}:*.grad"])
        raise InputError(
            "GRADIENTS is missing, and this is not a dump from record",
            hint=f"give two files, or two parts of one, as in {example}",
        )
    layers = address.pattern or "*"
    inputs = address._replace(pattern=f"{layers}.input")
    gradients = address._replace(pattern=f"{layers}.grad")
    return str(inputs), str(gradients)
