"""The `precond` command, and its table of subcommands."""

import os
from copy import copy
from importlib import import_module
from typing import Annotated, Any

import typer
import typer.main
from typer.core import TyperArgument, TyperCommand

import precond_cli
from precond_cli.cli.groups import with_groups_unpacked
from precond_cli.errors import ExitCode, InputError

# Each is a module of `commands`, with a function of the same name and an EXAMPLE for its help.
COMMANDS = ("precondition", "verify", "update", "sweep", "info", "hessian", "descend")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"precond {precond_cli.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Kaldi's leave-one-out Fisher preconditioner, and the critical points of toy losses."""


class _Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Typer would show an argument's type, <str>, beside its name."""
        for each in self.get_params(ctx):
            if isinstance(each, TyperArgument):
                nameless: Any = copy(each.type)
                nameless.get_metavar = lambda param, ctx: ""
                each.type = nameless
        super().format_help(ctx, formatter)


def build(names: tuple[str, ...] = COMMANDS) -> Any:
    """The command-line parser, with these subcommands."""
    app = typer.Typer(
        add_completion=names == COMMANDS,
        context_settings={"help_option_names": ["-h", "--help"]},
        epilog="Example: precond precondition R.npy -o result.h5",
    )
    app.callback()(_root)
    for name in names:
        module = import_module(f"precond_cli.cli.commands.{name}")
        app.command(
            name,
            cls=_Command,
            epilog=f"Example: {module.EXAMPLE}",
            context_settings=getattr(module, "CONTEXT_SETTINGS", None),
        )(with_groups_unpacked(getattr(module, name)))
    return typer.main.get_command(app)


def run(arguments: list[str]) -> int:
    """Run a command line and return its exit code."""
    # Building every subcommand would take longer than a small job does.
    is_named = bool(arguments) and arguments[0] in COMMANDS
    parser = build((arguments[0],) if is_named else COMMANDS)
    try:
        if os.environ.get("_PRECOND_COMPLETE"):  # A shell asks how the line could go on.
            parser.main(prog_name="precond")
        # Not parser.main, which turns a closed pipe and a crash into exit 1.
        with parser.make_context("precond", arguments or ["--help"]) as context:
            parser.invoke(context)
    except typer.Exit as stop:
        return stop.exit_code
    except SystemExit as stop:  # Completion ends with 0, and Rich with 1 if its pipe is closed.
        if stop.code:
            raise BrokenPipeError from stop
    except _USAGE_ERROR as error:
        command = error.ctx.command_path if error.ctx else "precond"
        raise InputError(error.format_message(), hint=f"see `{command} --help`") from error
    return ExitCode.DONE


# Typer raises Click's UsageError, but exports only this subclass of it.
_USAGE_ERROR: Any = typer.BadParameter.__base__
