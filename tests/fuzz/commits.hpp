// Fuzzes commit files.
#pragma once

#include <filesystem>
#include <fstream>
#include <string>

#include <hvcore/detail/support/crc32.hpp>
#include <hvcore/elastic.hpp>

#include "fuzz/input.hpp"
#include "support/scratch_file.hpp"

namespace fuzz {

/// Returns a file from the fuzzer. Most get the right start and checksum, so that they are parsed.
inline std::string commit_file(input& data) {
  const auto repairs = data.ConsumeIntegral<unsigned char>();
  std::string bytes = (repairs & 1) != 0 ? "" : std::string("HVCOMMIT\1\0\0\0\0\0\0\0", 16);
  bytes += data.ConsumeRandomLengthString();
  if ((repairs & 2) == 0) {
    hvcore::detail::write_value(bytes, hvcore::detail::crc32(bytes));
  }
  return bytes;
}

inline void commits(input& data) {
  static hvcore::communicator comm(hvcore::shm_backend(hvcore::shm_group{}),
                                   {.log_level = hvcore::log_level::off});
  const test::scratch_file directory("fuzzed commits");
  std::filesystem::create_directory(directory.path());
  do {
    const std::string name =
        "commit-" + std::to_string(data.ConsumeIntegral<unsigned char>()) + ".hvc";
    std::ofstream(directory.path() / name, std::ios::binary) << commit_file(data);
  } while (data.ConsumeBool());

  hvcore::elastic_state state({.directory = directory.path()});
  int step = 0;
  std::string text;
  state.track("s", step);
  state.track("t", [&] { return text; }, [&](std::string_view saved) { text = saved; });
  allow_errors([&] { state.sync(comm); });
}

}  // namespace fuzz
