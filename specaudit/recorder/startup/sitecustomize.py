"""Python runs this before the program, when a recording has put this folder on PYTHONPATH.

Any Python may find it, also one that is too old for specaudit or lacks it. That one runs as usual.
"""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if folder != here]
    sys.path_importer_cache.pop(here, None)

    # The environment's own `sitecustomize`, which this one hides, must still run.
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
        if os.environ.get("SPECAUDIT_RECORD"):
            _join()


def _join() -> None:
    search_path, loaded = sys.path[:], set(sys.modules)
    standard = os.path.dirname(os.__file__)
    in_front = search_path[: search_path.index(standard)] if standard in search_path else []
    taken = _standard_names_in([_folder_of_program()] + in_front)  # noqa: RUF005
    if taken:  # the recorder needs the standard modules of those names
        sys.path[:] = search_path[len(in_front) :] + in_front
    try:
        from specaudit.recorder.session import join

        if taken:  # these are otherwise imported later, when they would find the program's
            __import__("specaudit.recorder.exchange")
            __import__("specaudit.recorder.strace")
    except (ImportError, SyntaxError):
        if os.environ.pop("SPECAUDIT_FAREWELL", None):
            sys.stderr.write(
                "specaudit: not recording; install specaudit for " + sys.executable + "\n"
            )
    else:
        join()
    finally:
        sys.path[:] = search_path
        # Forget the standard modules, so that the program's imports find its own.
        for name in set(sys.modules) - loaded:
            if name.partition(".")[0] in taken:
                del sys.modules[name]


def _folder_of_program() -> str:
    """The folder that Python is about to put first on `sys.path`."""
    program: str = getattr(sys, "argv", [""])[0]
    if program in ("", "-", "-c", "-m"):
        return os.curdir
    return program if os.path.isdir(program) else os.path.dirname(os.path.realpath(program))


def _standard_names_in(folders: "list[str]") -> "set[str]":
    """The modules and packages in these folders that are named like a standard one."""
    standard = getattr(sys, "stdlib_module_names", ())
    found = set()
    for folder in folders:
        for entry in os.listdir(folder) if _can_list(folder) else ():
            name, extension = os.path.splitext(entry)
            if name in standard and (
                extension == ".py" or os.path.exists(os.path.join(folder, entry, "__init__.py"))
            ):
                found.add(name)
    return found.difference(sys.builtin_module_names)


def _can_list(folder: str) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.R_OK)


_start()
