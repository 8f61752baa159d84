// What the fuzz targets share.
#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <hvcore/error.hpp>

namespace fuzz {

using input = FuzzedDataProvider;

/// Bad input may make hvcore throw one of its own errors. Any other exception ends the fuzzer.
template <class Action>
void allow_errors(const Action& action) {
  try {
    action();
  } catch (const hvcore::error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace fuzz
