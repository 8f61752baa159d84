"""Makes a copy of Gloo's shared library that can be loaded beside any other Gloo.

usage: copy_gloo.py LIBRARY COPY NAMESPACE

In the copy's symbols, NAMESPACE takes the place of the namespace gloo. The dynamic linker therefore
never binds a call of one Gloo to a function of the other, in whichever order they are loaded.
"""

import re
import sys
from pathlib import Path

import lief

# hvcore uses only Gloo's TCP transport. This maps each library that the other parts need to a
# pattern that the names of its functions match.
UNUSED_LIBRARIES = {
    "libhiredis": r"redis.*|freeReplyObject",
    "libibverbs": r"_?ibv_.*",
}


def rename_namespace(library: lief.ELF.Binary, namespace: str) -> None:
    """A mangled name spells each identifier as its length and its letters."""
    for symbol in library.dynamic_symbols:
        symbol.name = str(symbol.name).replace("4gloo", f"{len(namespace)}{namespace}")


def drop_unused_libraries(library: lief.ELF.Binary) -> None:
    """Makes the references to their functions weak, so that the copy loads without them."""
    functions = re.compile("|".join(UNUSED_LIBRARIES.values()))
    for symbol in library.imported_symbols:
        if functions.fullmatch(str(symbol.name)):
            symbol.binding = lief.ELF.Symbol.BINDING.WEAK
    for name in map(str, library.libraries):
        if name.partition(".")[0] in UNUSED_LIBRARIES:
            library.remove_version_requirement(name)
            library.remove_library(name)


def main(original: str, copy: str, namespace: str) -> None:
    library = lief.ELF.parse(original)
    if library is None:
        sys.exit(f"A self-contained wheel needs Gloo as a shared library, which {original} is not.")
    rename_namespace(library, namespace)
    drop_unused_libraries(library)
    library.remove(lief.ELF.DynamicEntry.TAG.SONAME)
    library.add(lief.ELF.DynamicSharedObject(Path(copy).name))
    library.write(copy)


if __name__ == "__main__":
    main(*sys.argv[1:])
