"""Lets a newcomer pass the broadcasts that a script makes before its elastic function.

The job's ranks made those long ago. Skipping one is right only if the elastic state brings the same
values, so this is checked before the newcomer asks to be admitted.
"""

from collections.abc import Callable, Hashable, Iterable, Set

from .._errors import UsageError
from .world import ProcessSet, global_process_set, is_newcomer

_skipped: dict[Hashable, str] = {}


def skip_broadcast(
    process_set: ProcessSet, contents: Callable[[], Iterable[tuple[Hashable, str]]]
) -> bool:
    """Returns whether this is a newcomer, which must skip the broadcast.

    `contents` returns a key and a description for each tensor or optimizer in the broadcast.
    """
    if process_set is not global_process_set or not is_newcomer():
        return False
    _skipped.update(contents())
    return True


def check_skipped_broadcasts(keys_in_state: Set[Hashable]) -> None:
    """Raises an error unless the state holds everything whose broadcast was skipped."""
    for key, description in _skipped.items():
        if key not in keys_in_state:
            raise UsageError(
                f"the script has broadcast {description}, which a newcomer cannot receive because "
                "it is not in the elastic state; add it to the state, or move the broadcast into "
                "the elastic function"
            )
    _skipped.clear()
