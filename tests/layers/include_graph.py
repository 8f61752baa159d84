"""Reads which of hvcore's headers include which, without running a compiler.

A header's name is its path below include/hvcore/, such as "detail/os/futex.hpp".
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

IMPL = "detail/impl/"
IF_SEPARATE = "#if defined(HVCORE_SEPARATE_COMPILATION)"
IF_HEADER_ONLY = "#if !defined(HVCORE_SEPARATE_COMPILATION)"


@dataclass
class Header:
    #: Every header of hvcore that it includes, under any condition.
    includes: set[str] = field(default_factory=set)
    #: Those that it may include with HVCORE_SEPARATE_COMPILATION.
    separate_includes: set[str] = field(default_factory=set)
    #: Those that it includes unconditionally and before any code of its own.
    leading_includes: set[str] = field(default_factory=set)

    @property
    def impl_files(self) -> set[str]:
        """The files that define its functions, which it includes only in a header-only build."""
        return {name for name in self.includes - self.separate_includes if name.startswith(IMPL)}


def read_header(root: Path, name: str) -> Header:
    header = Header()
    conditions: list[str] = []  # The open #if lines, outermost first.
    has_seen_code = False
    for line in map(str.strip, (root / name).read_text(encoding="utf-8").splitlines()):
        if re.match(r"#\s*if", line):
            conditions.append(line)
        elif re.match(r"#\s*el", line):
            conditions[-1] = IF_HEADER_ONLY if conditions[-1] == IF_SEPARATE else line
        elif re.match(r"#\s*endif", line):
            conditions.pop()
        elif found := re.match(r'#\s*include\s*(?:<hvcore/(\S+\.hpp)>|"(\S+)")', line):
            included = found[1] or os.path.normpath(Path(name).parent / found[2])
            header.includes.add(included)
            if IF_HEADER_ONLY not in conditions:
                header.separate_includes.add(included)
            if not conditions and not has_seen_code:
                header.leading_includes.add(included)
        elif line and not line.startswith(("//", "#")):
            has_seen_code = True
    return header


def read_headers(root: Path) -> dict[str, Header]:
    """Returns every file below `root`, by name."""
    names = sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())
    return {name: read_header(root, name) for name in names}


def read_entries(text: str) -> dict[str, list[str]]:
    """Parses lists of the form `key: word word ...`, which may span lines and have # comments."""
    entries: dict[str, list[str]] = {}
    for word in re.sub(r"#.*", "", text).split():
        if word.endswith(":"):
            words = entries.setdefault(word.removesuffix(":"), [])
        else:
            words.append(word)
    return entries
