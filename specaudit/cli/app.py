"""The `specaudit` command: its subcommands, and what becomes of an exception."""

import gc
import sys
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from specaudit import __version__
from specaudit.cli.options import with_groups
from specaudit.cli.output import COULD_NOT_AUDIT, complain, write_output
from specaudit.errors import UsageError

# Each is the function of that name in the module of that name. A module may have a
# `CONTEXT_SETTINGS` for typer.
COMMANDS = (
    "check",
    "provoke",
    "record",
    "explain",
    "plan",
    "trace",
    "graph",
    "convert",
    "init",
    "schema",
)


def run() -> NoReturn:
    # Loading every command to run one would slow each start.
    named = [word for word in sys.argv[1:2] if word in COMMANDS]
    try:
        build_app(*named or COMMANDS)(prog_name="specaudit")
    except SystemExit as exit:
        if not isinstance(exit.__context__, typer.Abort):  # typer's word for a stray EOFError
            raise
    except UsageError as error:
        complain(str(error))
    except Exception as error:  # typer would exit 1, which a gate reads as "findings"
        complain(_crash_report(error))
    finally:
        gc.freeze()  # or the interpreter spends seconds on its way out, freeing a large graph
    sys.exit(COULD_NOT_AUDIT)


def build_app(*commands: str) -> typer.Typer:
    app = typer.Typer(
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_specaudit)
    for name in commands:
        module = import_module(f"specaudit.cli.{name}")
        settings = getattr(module, "CONTEXT_SETTINGS", None)
        app.command(name, context_settings=settings)(with_groups(getattr(module, name)))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        write_output([f"specaudit {__version__}\n"])
        raise typer.Exit


def _specaudit(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Audit the journals of speculative agent runs for what a rollback did not take back.

    \b
    Example:
      specaudit check run.jsonl
    """
    gc.freeze()  # start-up is over, and what it made is here to stay
    gc.enable()


def _crash_report(error: Exception) -> str:
    import traceback

    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"specaudit {__version__} itself failed, so there is no verdict: "
        f"{type(error).__name__}: {error} (at {frame.filename}:{frame.lineno})"
    )
