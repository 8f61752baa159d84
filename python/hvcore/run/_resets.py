"""Counts the changes of an elastic job, which its reset limit bounds."""

from ._decision import Slot


class ResetCounter:
    """A reset is a member's failure, or a change of the slots that should have workers.

    A newcomer's slot counts when it is added, so its failure and its replacement do not.
    """

    def __init__(self) -> None:
        self.count = 0
        self.has_lost_member = False  # The next update() will count this loss.
        self.unjoined: set[Slot] = set()  # The newcomers of these slots failed to join.
        self._free_replacements = 0  # This many other slots may replace those without a reset.
        self._counted: set[Slot] = set()  # An earlier reset covers the removal of these slots.

    def update(self, before: set[Slot], after: set[Slot], retained: set[Slot]) -> None:
        """Counts at most one reset. The `retained` slots are gone, but will be removed later."""
        added, removed = after - before, before - after
        free = self._free_replacements + len(removed & self.unjoined)
        has_shrunk = self.has_lost_member or removed - self.unjoined - self._counted
        if has_shrunk or len(added - self.unjoined) > free:
            self.count += 1
            self._counted = set(retained)
        self._counted &= retained
        self._free_replacements = max(free - len(added), 0)
        self.has_lost_member = False
