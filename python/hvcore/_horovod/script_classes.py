"""Pickles the classes of the main script so that they keep their identity in another process.

cloudpickle alone would make a second class there. Its instances would fail `isinstance`, and the
members of an enum would differ from the script's own.
"""

import pickle
import sys
from typing import Any

import cloudpickle


class ScriptPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickles a class of the script by its name, with its code for a process that lacks it."""
        if not _is_known_by_name(value):
            return super().reducer_override(value)
        try:
            code = cloudpickle.dumps(value)
        except Exception:  # Its methods may use a global that cannot be pickled.
            code = None
        return _load_class, (value.__qualname__, code)


def _is_known_by_name(value: object) -> bool:
    if not isinstance(value, type) or value.__module__ != "__main__":
        return False
    return _find_class(value.__qualname__) is value


def _load_class(name: str, code: bytes | None) -> Any:
    """Commit files refer to this function by its name."""
    if (found := _find_class(name)) is not None:
        return found
    if code is None:
        raise pickle.UnpicklingError(f"the main script has no class {name}")
    return pickle.loads(code)


def _find_class(name: str) -> type | None:
    """Returns the script's class of that qualified name, if there is exactly one."""
    if "<locals>" in name:
        return None
    found: object = sys.modules["__main__"]
    for part in name.split("."):
        found = getattr(found, part, None)
    if isinstance(found, type):
        return found
    # Under hvcore.run, Ray and Spark, the script's classes exist but `__main__` is another module.
    namesakes = [
        each
        for each in _all_classes()
        if each.__qualname__ == name and each.__module__ == "__main__"
    ]
    return namesakes[0] if len(namesakes) == 1 else None


def _all_classes() -> list[type]:
    seen: dict[int, type] = {}
    pending: list[type] = [object]
    while pending:
        each = pending.pop()
        if id(each) not in seen:
            seen[id(each)] = each
            pending += type.__subclasses__(each)
    return list(seen.values())
