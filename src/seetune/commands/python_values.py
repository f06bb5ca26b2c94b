"""Rows and media that are given as Python objects, in the form in which a command line would name them."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from PIL.Image import Image

from seetune.config.dialects.arguments import ConfigSource, key_of, merge
from seetune.config.stored_yaml import escaped
from seetune.core.errors import DataError
from seetune.metrics.functions import FUNCTION_KEYS, as_written

Medium = str | os.PathLike[str] | bytes | Image
Files = Medium | Sequence[Medium]
Given = TypeVar("Given", bound=ConfigSource)


def with_rows_stored(settings: Given) -> Given | dict[str, Any]:
    """Replaces rows in memory by the paths of their copies in the cache. Their text is never interpolated.

    Functions that are given as `custom_metric` or `reward_funcs` get names too.
    """
    if not isinstance(settings, Mapping):
        return settings
    stored = dict(settings)
    for written, given in settings.items():
        key = key_of(written)
        items = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
        is_named = isinstance(given, os.PathLike) or all(isinstance(item, str | int | float | None) for item in items)
        if key in FUNCTION_KEYS:
            stored[written] = as_written(key, given)
        if key in ("dataset", "eval_dataset") and not is_named:
            from seetune.data.in_memory import as_paths  # only here, since its imports take a while

            stored |= escaped({written: as_paths(key, given)})
    return stored


def input_paths(given: Any) -> list[str]:
    """Returns the input of `predict` as paths. Rows and pictures in memory are copied to the cache."""
    items = given if isinstance(given, list | tuple) else [given]
    if not items or (isinstance(given, str) and not given.strip()):
        raise DataError("--input is empty. Name a folder of pictures or a data file.")
    if all(isinstance(item, str | os.PathLike) for item in items):
        return list(map(os.fspath, items))
    from seetune.data.in_memory import as_paths  # only here, since its imports take a while

    are_pictures = all(isinstance(item, Image | bytes) for item in items)
    return as_paths("input", [{"image": item} for item in items] if are_pictures else given)


def merged_settings(config: ConfigSource, overrides: dict[str, Any]) -> dict[str, Any]:
    return merge(with_rows_stored(config), with_rows_stored(overrides))


def media_sources(files: Files) -> list[Any]:
    """Returns one medium or several as a list of paths, URLs and bytes, as a row would hold them."""
    is_list = isinstance(files, Sequence) and not isinstance(files, str | bytes)
    media: Any = files if is_list else [files]
    return [_media_source(medium) for medium in media if medium is not None]


def _media_source(medium: Any) -> Any:
    if isinstance(medium, str | os.PathLike):
        return os.path.expanduser(medium)  # noqa: PTH111 (or a URL)
    if isinstance(medium, bytes):
        return medium
    if isinstance(medium, list | tuple):  # the frames of one video
        return media_sources(medium)
    if not isinstance(medium, Image):
        raise DataError(f"Media are paths, URLs, bytes or PIL images, not values of the type {type(medium).__name__}.")
    from seetune.data.media.downloads import as_file

    try:
        return as_file(medium)
    except ValueError as error:
        raise DataError(f"The prompt: {error}.") from None
