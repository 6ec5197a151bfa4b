"""Options that go together reach a command as one value. Typer knows only single parameters."""

import inspect
from collections.abc import Callable
from typing import Any


class OptionGroup:
    """A dataclass whose fields are declared as a command's parameters would be.

    Each leaves out `eq` and `repr`, which would be generated at every start and never used.
    """


def with_groups_unpacked(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer must see it, with each group's fields in the place of the group."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, type[OptionGroup]] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        declared = parameter.annotation
        if isinstance(declared, type) and issubclass(declared, OptionGroup):
            groups[name] = declared
            parameters += inspect.signature(declared).parameters.values()
        else:
            parameters.append(parameter)

    def call(**values: Any) -> None:
        for name, group in groups.items():
            fields = inspect.signature(group).parameters
            values[name] = group(**{field: values.pop(field) for field in fields})
        command(**values)

    by_keyword = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in parameters]
    call.__signature__ = inspect.Signature(by_keyword)  # type: ignore[attr-defined]
    call.__annotations__ = {each.name: each.annotation for each in parameters}
    call.__doc__ = command.__doc__
    return call
