"""Reads a list of the names that a release's headers provided, and turns it into C++ checks.

tests/compatibility/0.1.0/public_names.txt explains the format.
"""

from include_graph import read_entries


class PublicNames:
    def __init__(self, text: str):
        self.entries = read_entries(text)

    def provided_by(self, header: str, available: set[str]) -> set[str]:
        """Leaves out the headers that are not `available`, such as those of a missing component."""
        names = set()
        for word in self.entries.get(header, []):
            if not word.endswith(".hpp"):
                names.add(word)
            elif word in available:
                names |= self.provided_by(word, available)
        return names

    def checks_of(self, header: str, available: set[str]) -> str:
        """Returns code that compiles only if all the header's names have been declared."""
        lines = [f'#line 1 "the public names of {header}"', "namespace public_names {"]
        for name in sorted(self.provided_by(header, available)):
            if name.endswith("{}"):
                lines.append(f"static_assert(sizeof(hvcore::{name.removesuffix('{}')}) > 0);")
            else:
                lines.append(f"using hvcore::{name};")
        return "\n".join([*lines, "}\n"])
