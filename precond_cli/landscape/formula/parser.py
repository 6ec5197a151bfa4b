"""From a formula's text to its graph and its variables. The text is never evaluated."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from precond_cli.errors import InputError, parameter
from precond_cli.landscape.arithmetic.graph import Graph
from precond_cli.landscape.formula.grammar import Grammar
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
    """A sort key that puts x2 before x10."""
    parts = re.split(r"([0-9]{1,30})", name)  # Text and numbers in turn, with text first.
    return [int(part) if i % 2 == 1 else part for i, part in enumerate(parts)]


def parse(text: str, variables: Sequence[str] | None = None, data: Collection[str] = ()) -> Formula:
    """`variables` fixes their order. Names in `data` stand for columns of data instead."""
    heading = split_heading(tokenize(text))
    if heading.body[0].kind == "end":
        raise InputError("the formula is empty", hint='try: precond hessian "x^2 - y^2"')
    listed = [plain_name(name) for name in variables or ()]
    arguments = heading.arguments
    if listed or any(name in data for name in arguments):  # Then they are not the loss's variables.
        arguments = []
    declared = {*listed, *arguments, *data}
    is_closed = bool(listed) or len(arguments) > 1  # A lone argument may stand for a vector.
    body = list(Words(text, heading.body, declared, is_closed=is_closed).split())
    body = with_sigmoids(body, declared)

    names = {t.text for t in body if t.is_name and (t.text in declared or not is_built_in(t.text))}
    columns = sorted(names.intersection(data).difference(listed), key=natural_order)
    found = sorted(names.difference(columns), key=natural_order)
    for name in heading.results:
        if name in found:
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
    grammar = Grammar(text, body, graph, leaves, declared)
    whole = grammar.formula()
    notes = list(dict.fromkeys(grammar.notes))
    if not _is_as_typed(whole.text, text):
        notes.append(f"read as {whole.text}")
    return Formula(
        text=" ".join(text.split()),
        graph=graph,
        root=whole.node,
        variables=tuple(ordered),
        columns=tuple(columns),
        notes=tuple(notes),
    )


def _is_as_typed(as_read: str, typed: str) -> bool:
    """Apart from spaces, a heading, and ** for ^."""
    squeezed = "".join(typed.replace("**", "^").split())
    return squeezed.endswith(as_read.replace(" ", ""))


def _in_declared_order(
    text: str, body: list[Token], arguments: list[str], found: list[str]
) -> list[str]:
    """An argument w may stand for w_1, w_2, …, and a lone one such as θ for all the variables."""
    ordered = []
    for name in dict.fromkeys(arguments):
        parts = [each for each in found if stem(each) == name and each not in arguments]
        ordered += parts if parts and name not in found else [name]
    if len(arguments) <= 1 and set(ordered).isdisjoint(found):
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
        # The 0 keeps a full stop after the name from being dropped as the end of a sentence.
        if [token.kind for token in tokenize(f"{name} 0")] != ["word", "number", "end"]:
            raise InputError(f"{name!r} is not a variable's name", where=where)
        if listed.count(name) > 1:
            raise InputError(f"{name} is listed twice", where=where)
    if missing := [name for name in found if name not in listed]:
        raise InputError(f"the formula also has {', '.join(missing)}", where=where)
