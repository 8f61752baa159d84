// Lets several programs share one translation unit, so that a header-only core is compiled once.
#pragma once

#include <cstdio>
#include <initializer_list>
#include <string_view>

struct named_program {
  std::string_view name;
  int (*entry)(int argc, char** argv);
};

/// Runs the program that the first argument names, with the remaining arguments.
inline int dispatch(int argc, char** argv, std::initializer_list<named_program> programs) {
  for (const named_program& program : programs) {
    if (argc > 1 && program.name == argv[1]) {
      return program.entry(argc - 1, argv + 1);
    }
  }
  std::fputs("the first argument must name a program\n", stderr);
  return 2;
}
