"""Imports the functions and classes that settings name as `package.module:name`, and optional libraries."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from ucan_dist.errors import InputError, debugging, first_line, shortened


def import_callable(reference: str, setting: str) -> Callable[..., Any]:
    """Return the function or class that `reference` names. `setting` is the setting's name, for messages.

    The working folder is searched last, since the `ucan` command does not have it on Python's path.
    """
    module_name, _, attributes = reference.partition(":")
    added = [] if os.getcwd() in sys.path else [os.getcwd()]
    sys.path += added
    try:
        found: Any = importlib.import_module(module_name)
        for attribute in attributes.split("."):
            found = getattr(found, attribute)
    except Exception as error:
        if debugging():
            raise
        raise InputError(
            f'{setting} is "{shortened(reference)}", which cannot be imported. {type(error).__name__}: '
            f"{first_line(error)} Its module must be installed, on PYTHONPATH, or in the working folder."
        ) from None
    finally:
        sys.path[:] = [folder for folder in sys.path if folder not in added]
    if not callable(found):
        raise InputError(f'{setting} is "{shortened(reference)}", which is a {type(found).__name__}. Name a function.')
    return found


def import_factory(reference: str, setting: str) -> Callable[[], Any]:
    """Return what `import_callable` does, if that can be called with no arguments."""
    found = import_callable(reference, setting)
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise InputError(f'{setting} is "{shortened(reference)}", which should need no arguments: {error}.') from None
    return found


def import_extra(name: str, need: str) -> Any:
    """Return the optional library `name`, whose extra has the same name. `need` says which setting asks for it."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"{need}, which needs {name}. Install ucan-dist with its {name} extra.") from None


def source_code(reference: str | None, setting: str) -> str | None:
    """Return the source of the module that defines what `reference` names, so that a run can tell when it changes.

    A notebook has no such source, so there it is that of the function alone. Without a reference, return None.
    """
    if reference is None:
        return None
    found = import_callable(reference, setting)
    for owner in (inspect.getmodule(found), found):
        try:
            return inspect.getsource(owner or found)
        except (OSError, TypeError):
            continue
    return reference
