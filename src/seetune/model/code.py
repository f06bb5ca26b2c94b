"""Which code a model runs. A library's version does not tell, since its files can be edited and its classes patched."""

import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

from torch import nn

from seetune.core.digests import digest_of, file_digest


def code_digest(model: nn.Module) -> str | None:
    """Returns a digest of the files that the functions of the model's classes and of their modules come from.

    It is None if a script has put a function of its own there. What that does may depend on anything.
    """
    classes = {base for module in model.modules() for base in type(module).__mro__ if issubclass(base, nn.Module)}
    modules = {sys.modules[one.__module__] for one in classes if one.__module__ in sys.modules}
    files = {function.__code__.co_filename for owner in (*classes, *modules) for function in _functions_in(owner)}
    # A package that is installed from its sources lies elsewhere.
    packages = [sys.modules[name].__path__[0] for name in ("torch", "transformers", "seetune")]
    libraries = [*packages, *map(sysconfig.get_path, ("stdlib", "platstdlib"))]
    paths = [Path(file) for file in files if not file.startswith("<frozen ")]
    if not all(_is_installed(path, libraries) for path in paths):
        return None
    try:
        return digest_of(sorted(map(file_digest, paths)))
    except OSError:
        return None


def _is_installed(path: Path, libraries: list[str]) -> bool:
    return path.is_absolute() and (
        not {"site-packages", "dist-packages"}.isdisjoint(path.parts) or any(map(path.is_relative_to, libraries))
    )


def _functions_in(owner: Any) -> Iterator[FunctionType]:
    for value in vars(owner).values():
        if isinstance(value, classmethod | staticmethod):
            value = value.__func__
        elif isinstance(value, property):
            value = value.fget
        if isinstance(value, FunctionType):
            yield value
