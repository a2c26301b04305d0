"""A later layer that changes an anchored value changes its aliases too, as an edit of the file would."""

from typing import Any

from runner.config.document import Alias, Document, KeyPath, value_at
from runner.config.references import map_scalars

_MISSING = object()


def follow_anchors(document: Document, before: Any, layer: Any, at: KeyPath = ()) -> None:
    """Bring a document's aliases in line with their anchors, in place.

    Args:
        document: With the layer merged in.
        before: Its data without the layer.
        layer: What the layer has for the key `at`.
        at: The top of the config, for a file.
    """
    if not document.aliases:
        return
    given = _given_keys(layer, at)
    document.data = map_scalars(lambda _, value: value, document.data)  # it shares sections with `before`
    for alias in document.aliases:  # in the file's order, so an alias of an alias follows too
        alias.own_keys.update(given)
        old = _value_or_missing(before, alias.anchor)
        new = _value_or_missing(document.data, alias.anchor)
        own = _value_or_missing(document.data, alias.place)
        is_replaced = any(alias.place[:length] in alias.own_keys for length in range(len(alias.place)))
        if _MISSING not in (old, new, own) and not is_replaced:
            value_at(document.data, alias.place[:-1])[alias.place[-1]] = _followed(old, new, own, alias, alias.place)


def _given_keys(layer: Any, at: KeyPath) -> set[KeyPath]:
    """Return the keys whose values a layer replaces. A section with a `_target_` is one as a whole."""
    if not isinstance(layer, dict):
        return {at[:-1] if at[-1:] == ("_target_",) else at}
    return {path for key, value in layer.items() for path in _given_keys(value, (*at, key))}


def _followed(old: Any, new: Any, own: Any, alias: Alias, path: KeyPath) -> Any:
    """Return an alias's `own` value at `path`, with the change from `old` to `new` made in it too."""
    if old == new or path in alias.own_keys:
        return own
    if not all(isinstance(value, dict) for value in (old, new, own)):
        has_own_part = any(key[: len(path)] == path for key in alias.own_keys)
        if has_own_part and isinstance(own, list):
            return own
        return map_scalars(lambda _, value: value, new)
    followed = {
        key: _followed(old.get(key, _MISSING), new.get(key, _MISSING), own.get(key, _MISSING), alias, (*path, key))
        for key in own | new
    }
    return {key: value for key, value in followed.items() if value is not _MISSING}


def _value_or_missing(data: Any, path: KeyPath) -> Any:
    try:
        return value_at(data, path)
    except (LookupError, TypeError):
        return _MISSING
