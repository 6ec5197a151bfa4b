"""From a formula's text to its graph and its variables. The text is never evaluated."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from precond_cli.errors import InputError, parameter
from precond_cli.landscape.formula.grammar import Grammar
from precond_cli.landscape.formula.graph import Graph
from precond_cli.landscape.formula.heading import split_heading
from precond_cli.landscape.formula.names import Words, is_built_in, stem, with_sigmoids
from precond_cli.landscape.formula.tokens import Token, plain_name, syntax_error, tokenize

MAX_VARIABLES = 100


@dataclass(frozen=True)
class Formula:
    text: str
    graph: Graph
    root: int
    variables: tuple[str, ...]
    columns: tuple[str, ...]  # The names that stand for data.
    notes: tuple[str, ...]  # How it was read, where that is not as it was typed.


def natural_order(name: str) -> list[int | str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]{1,30})", name))]


def parse(text: str, variables: Sequence[str] | None = None, data: Collection[str] = ()) -> Formula:
    """`variables` fixes their order. Names in `data` stand for columns of data instead."""
    results, arguments, body = split_heading(tokenize(text))
    if len(body) == 1:
        raise InputError("the formula is empty", hint='try: precond hessian "x^2 - y^2"')
    listed = [plain_name(name) for name in variables or ()]
    if listed or any(name in data for name in arguments):  # Then they are not the loss's variables.
        arguments = []
    reserved = {*listed, *arguments, *data}
    body = list(Words(text, body, reserved, is_closed=bool(listed or arguments[1:])).split())
    body = with_sigmoids(body, reserved)
    names = {t.text for t in body if t.is_name and (t.text in reserved or not is_built_in(t.text))}
    columns = sorted(names & {*data} - {*listed}, key=natural_order)
    found = sorted(names - {*columns}, key=natural_order)
    for name in {*results} & {*found}:
        cause = f"{name} is on both sides of the ="
        raise InputError(cause, where="formula", hint="give the loss alone, not an equation")
    ordered = listed or _in_declared_order(text, body, arguments, found)
    if len(ordered) > MAX_VARIABLES:
        raise InputError(f"the formula has more than the limit of {MAX_VARIABLES} variables")
    if variables is not None:
        _check_listed(listed, found)
    graph = Graph()
    leaves = {name: graph.variable(i) for i, name in enumerate(ordered)}
    leaves |= {name: graph.column(i) for i, name in enumerate(columns)}
    grammar = Grammar(text, body, graph, leaves, reserved)
    root, as_read, _ = grammar.formula()
    is_as_typed = "".join(text.replace("**", "^").split()).endswith(as_read.replace(" ", ""))
    notes = list(dict.fromkeys(grammar.notes))
    if not is_as_typed:
        notes.append(f"read as {as_read}")
    shown = " ".join(text.split())
    return Formula(shown, graph, root, tuple(ordered), tuple(columns), tuple(notes))


def _in_declared_order(
    text: str, body: list[Token], arguments: list[str], found: list[str]
) -> list[str]:
    """An argument w may stand for w_1, w_2, …, and a lone one such as θ for all the variables."""
    ordered = []
    for name in dict.fromkeys(arguments):
        parts = [each for each in found if stem(each) == name and each not in arguments]
        ordered += parts if parts and name not in found else [name]
    if len(arguments) <= 1 and not {*ordered} & {*found}:
        return found
    for token in body:
        if token.is_name and token.text in found and token.text not in ordered:
            cause = f"{token.text} is not one of the arguments ({', '.join(arguments)})"
            advice = "put a number in its place, or add it to the arguments:"
            raise syntax_error(text, token.position, cause, advice)
    return ordered


def _check_listed(listed: list[str], found: list[str]) -> None:
    where = parameter("variables")
    for name in listed:
        if [token.kind for token in tokenize(f"{name} 0")] != ["word", "number", "end"]:
            raise InputError(f"{name!r} is not a variable's name", where=where)
        if listed.count(name) > 1:
            raise InputError(f"{name} is listed twice", where=where)
    if missing := [name for name in found if name not in listed]:
        raise InputError(f"the formula also has {', '.join(missing)}", where=where)
