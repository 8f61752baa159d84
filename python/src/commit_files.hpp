// Binds the store that keeps the commits of an elastic job on disk.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <hvcore/detail/support/record.hpp>
#include <hvcore/detail/training/commit_store.hpp>
#include <hvcore/hvcore.hpp>

#include "byte_arrays.hpp"
#include "released_gil.hpp"

namespace hvcore::python {

/// Writes commit `number`, and then removes all but the newest `keep` commits.
inline void write_commit(const std::filesystem::path& directory, std::uint64_t number,
                         const std::map<std::string, byte_array>& entries, std::size_t keep) {
  const released_gil unlocked;
  std::size_t size = 0;
  for (const auto& [name, value] : entries) {
    size += 2 * sizeof(std::uint64_t) + name.size() + value.size();
  }
  detail::commit newest{.number = number, .entries = {}};
  newest.entries.reserve(size);
  for (const auto& [name, value] : entries) {
    detail::write_text(newest.entries, name);
    detail::write_text(newest.entries, text_of(value));
  }
  detail::commit_store(directory).write(newest, keep);
}

/// Prepares the directory for writing, and returns its newest intact commit if it has one.
inline std::optional<detail::commit> find_commit(const std::filesystem::path& directory) {
  const released_gil unlocked;
  const config settings;
  const detail::logger log(settings.log_level, settings.log);
  const detail::commit_store store(directory);
  store.prepare();
  return store.read([&](std::string_view line) { log(log_level::warning, line); });
}

/// Returns None, or the number and the entries of the newest commit. The names are bytes, and the
/// values are arrays that share the ownership of one copy of the file.
inline nb::object read_commit(const std::filesystem::path& directory) {
  std::optional<detail::commit> found = find_commit(directory);
  if (!found) {
    return nb::none();
  }
  const shared_bytes file(std::move(found->entries));
  const nb::dict entries;
  for (detail::record_reader reader(file.text()); !reader.empty();) {
    const std::string_view name = reader.read_text();
    entries[nb::bytes(name.data(), name.size())] = file.array_of(reader.read_text());
  }
  return nb::make_tuple(found->number, entries);
}

inline void bind_commit_files(nb::module_& module) {
  module.def("write_commit", write_commit);
  module.def("read_commit", read_commit);
}

}  // namespace hvcore::python
