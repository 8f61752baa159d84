// The libFuzzer targets, in one program so that hvcore's headers are compiled once.
// usage: FUZZ_TARGET=variables|control|sockets|commits fuzzer [LIBFUZZER_OPTION...]

#include <cstddef>
#include <cstdint>
#include <map>
#include <string_view>

#include "fuzz/commits.hpp"
#include "fuzz/control.hpp"
#include "fuzz/sockets.hpp"
#include "fuzz/variables.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  static const auto target = std::map<std::string_view, void (*)(fuzz::input&)>{
      {"variables", fuzz::variables},
      {"control", fuzz::control},
      {"sockets", fuzz::sockets},
      {"commits", fuzz::commits}}.at(hvcore::detail::variable("FUZZ_TARGET").value());
  fuzz::input data(bytes, size);
  target(data);
  return 0;
}
