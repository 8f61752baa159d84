#!/usr/bin/env python3
"""Shows that the checks in this directory can fail, by giving them a tiny tree with a fault.

The environment variable CXX names the compiler.
"""

import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

LAYERS = """
low:  detail/low/
api:  api.hpp
top:  top.hpp  detail/impl/
"""


def include(name: str) -> str:
    return f"#include <hvcore/{name}>\n"


def if_header_only(text: str) -> str:
    return f"#if !defined(HVCORE_SEPARATE_COMPILATION)\n{text}#endif\n"


SOUND_TREE = {
    "detail/low/a.hpp": "namespace hvcore { struct a {}; }\n",
    "detail/low/b.hpp": include("detail/low/a.hpp") + "namespace hvcore { struct b : a {}; }\n",
    "api.hpp": include("detail/low/b.hpp") + if_header_only(include("detail/impl/api.hpp")),
    "detail/impl/api.hpp": include("api.hpp"),
    "top.hpp": include("api.hpp"),
}


class TinyTree(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.scratch = Path(scratch.name)
        self.root = self.scratch / "hvcore"
        for name, text in SOUND_TREE.items():
            self.append(name, "#pragma once\n" + text)

    def append(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        with (self.root / name).open("a") as file:
            file.write(text)

    def expect(self, status, message, script, *arguments):
        command = [sys.executable, "-B", Path(__file__).with_name(script), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        self.assertIn(message, done.stdout, done.stderr)
        self.assertEqual(done.returncode, status)


class LayerCheck(TinyTree):
    def check(self, status, message):
        (self.scratch / "layers.txt").write_text(LAYERS)
        self.expect(status, message, "check_layers.py", self.scratch / "layers.txt", self.root)

    def test_sound_tree(self):
        self.check(0, "5 headers in 3 layers; 0 problem(s)")

    def test_later_layer(self):
        self.append("detail/low/c.hpp", '#include "../../top.hpp"\n')
        self.check(1, "detail/low/c.hpp (low) includes top.hpp, from a later layer (top)")

    def test_impl_file_in_both_modes(self):
        self.append("detail/impl/c.hpp", "")
        self.append("api.hpp", include("detail/impl/c.hpp"))
        self.check(1, "api.hpp (api) includes detail/impl/c.hpp, from a later layer (top)")

    def test_no_layer(self):
        self.append("detail/other/c.hpp", "")
        self.check(1, "detail/other/c.hpp is in no layer")

    def test_unlisted_public_header(self):
        self.append("extra.hpp", "")
        self.check(1, "extra.hpp is outside detail/, but is not listed as a public header")

    def test_removed_public_header(self):
        (self.root / "top.hpp").unlink()
        self.check(1, "top.hpp is listed, but is neither a header")

    def test_cycle_within_a_layer(self):
        self.append("detail/low/a.hpp", include("detail/low/b.hpp"))
        self.check(1, "these headers include each other: detail/low/")

    def test_cycle_through_an_impl_file(self):
        self.append("detail/impl/helper.hpp", include("api.hpp"))
        self.append("detail/impl/api.hpp", include("detail/impl/helper.hpp"))
        self.check(0, "0 problem(s)")
        self.append("top.hpp", include("detail/impl/helper.hpp"))
        self.check(1, "detail/impl/helper.hpp includes api.hpp, whose impl file needs it")


class SeparationCheck(TinyTree):
    def check(self, status, message, costly="detail/impl/*"):
        rules = self.scratch / "separation.txt"
        rules.write_text(f"costly: {costly}\nallowed:\nexempt:\n")
        self.expect(status, message, "check_separation.py", rules, self.root)

    def test_sound_tree(self):
        self.check(0, "0 problem(s)")

    def test_impl_file_in_both_modes(self):
        self.append("top.hpp", include("detail/impl/api.hpp"))
        self.check(1, "reached: top.hpp -> detail/impl/api.hpp")

    def test_indirect_include(self):
        self.check(1, "api.hpp -> detail/low/b.hpp -> detail/low/a.hpp", costly="detail/low/a.hpp")

    def test_stale_pattern(self):
        self.check(1, "detail/gone/* matches no header", costly="detail/gone/*")


class AloneCheck(TinyTree):
    def check(self, status, message, names="api.hpp: a b{}  top.hpp: api.hpp"):
        (self.scratch / "names.txt").write_text(names)
        compiler = [os.environ.get("CXX", "c++"), f"-I{self.scratch}"]
        arguments = [self.root, self.scratch / "names.txt", "--precompile=detail/low/b.hpp"]
        self.expect(status, message, "check_alone.py", *arguments, "--", *compiler)

    def test_sound_tree(self):
        self.check(0, "5 headers in 4 compiler runs, of which 0 failed")

    def test_missing_include_that_every_includer_supplies(self):
        self.append("detail/low/c.hpp", "struct c : hvcore::b {};\n")
        self.append("top.hpp", include("detail/low/c.hpp"))
        self.check(1, "of which 1 failed")

    def test_missing_standard_header_that_is_precompiled_for_others(self):
        self.append("detail/low/b.hpp", "#include <cstddef>\n")
        self.append("detail/low/a.hpp", "using c = std::ptrdiff_t;\n")
        self.check(1, "detail/low/a.hpp:3")

    def test_include_that_comes_too_late(self):
        self.append("late.hpp", "struct late : hvcore::a {};\n" + include("top.hpp"))
        self.check(1, "of which 1 failed")

    def test_fault_in_header_only_mode_alone(self):
        self.append("api.hpp", if_header_only("#error\n"))
        self.check(1, "of which 1 failed")

    def test_removed_header(self):
        self.check(1, "These released headers are gone: old.hpp", names="old.hpp: a")

    def test_name_that_came_through_an_include(self):
        self.append("other.hpp", "namespace hvcore {}\n")
        self.check(1, "the public names of other.hpp", names="api.hpp: a  other.hpp: api.hpp")

    def test_type_that_is_only_declared(self):
        self.append("api.hpp", "namespace hvcore { struct c; }\n")
        self.check(0, "of which 0 failed", names="api.hpp: c")
        self.check(1, "the public names of api.hpp", names="api.hpp: c{}")


if __name__ == "__main__":
    unittest.main()
