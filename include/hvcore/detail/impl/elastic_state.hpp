// Defines what <hvcore/training/elastic_state.hpp> declares.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/detail/support/record.hpp>
#include <hvcore/detail/training/commit_store.hpp>
#include <hvcore/training/elastic_state.hpp>

namespace hvcore {

HVCORE_INLINE void elastic_state::commit() {
  if (confirm_results_) {
    confirm_results_();
  }
  // A commit that is made before the disk has been read must not look newer than those on disk.
  const bool counts = has_synced_ || options_.directory.empty();
  keep_copy(counts ? commit_count() + 1 : 0);
  if (!written_at_ || std::chrono::steady_clock::now() - *written_at_ >= options_.disk_interval) {
    flush();
  }
  if (after_commit_) {
    after_commit_();
  }
}

HVCORE_INLINE void elastic_state::flush() {
  if (is_writer_ && kept_ && kept_->number != on_disk_) {
    detail::commit_store(options_.directory).write(*kept_, options_.keep_on_disk);
    written_at_ = std::chrono::steady_clock::now();
    on_disk_ = kept_->number;
  }
}

HVCORE_INLINE void elastic_state::restore() {
  if (!kept_) {
    detail::raise<usage_error>({"there is no commit to restore"});
  }
  apply(*kept_);
}

HVCORE_INLINE void elastic_state::add(const std::string& name, entry added) {
  if (kept_ || !entries_.emplace(name, std::move(added)).second) {
    detail::raise<usage_error>({"the state ", detail::in_quotes(name), " is tracked ",
                                kept_ ? "after the first commit or sync" : "twice"});
  }
}

HVCORE_INLINE std::string elastic_state::describe() const {
  std::string lines;
  for (const auto& [name, each] : entries_) {
    const std::string size = each.load ? "any size" : detail::concat({each.place.size(), " bytes"});
    detail::append(lines, {name, ": ", size, "\n"});
  }
  return lines;
}

// The number is appended to the entries for the time being, which saves a copy of them.
HVCORE_INLINE void elastic_state::export_commit(detail::function_ref<void(std::string_view)> use) {
  if (!kept_) {
    detail::raise<usage_error>({"there is no commit to give to a newcomer"});
  }
  std::string& bytes = kept_->entries;
  const std::size_t size = bytes.size();
  detail::write_value(bytes, kept_->number);
  try {
    use(bytes);
  } catch (...) {
    bytes.resize(size);
    throw;
  }
  bytes.resize(size);
}

HVCORE_INLINE void elastic_state::import_commit(std::string bytes) {
  const std::size_t size = bytes.size() - std::min(bytes.size(), sizeof(std::uint64_t));
  const auto number =
      detail::record_reader(std::string_view(bytes).substr(size)).read_value<std::uint64_t>();
  bytes.resize(size);
  kept_.emplace(detail::commit{number, std::move(bytes)});
  has_synced_ = true;
  has_resized_ = true;
}

HVCORE_INLINE std::string elastic_state::find_first_commit(const config& settings) try {
  if (!options_.directory.empty()) {
    const detail::logger log(settings.log_level, settings.log);
    const detail::commit_store store(options_.directory);
    store.prepare();
    if (auto found = store.read([&](std::string_view line) { log(log_level::warning, line); })) {
      on_disk_ = found->number;
      kept_ = std::move(found);
    }
  }
  if (!kept_) {
    keep_copy(0);
  }
  return {};
} catch (const resource_error& problem) {
  return problem.what();
}

HVCORE_INLINE void elastic_state::keep_copy(std::uint64_t number) {
  // The new copy reuses the memory of the old one. So the `save` functions and the allocation,
  // which can throw, come before the old copy is cleared.
  std::vector<std::string> saved;
  std::size_t size = 0;
  for (const auto& [name, each] : entries_) {
    size += 2 * sizeof(std::uint64_t) + name.size() + each.place.size() +
            saved.emplace_back(each.save ? each.save() : "").size();
  }
  detail::commit fresh;
  std::string& bytes = kept_ ? kept_->entries : fresh.entries;
  bytes.reserve(size + sizeof(number));  // export_commit() appends the number.
  bytes.clear();
  auto next = saved.begin();
  for (const auto& [name, each] : entries_) {
    detail::write_text(bytes, name);
    detail::write_text(bytes, each.save ? std::string_view(*next) : detail::text_in(each.place));
    ++next;
  }
  kept_.emplace(detail::commit{number, std::move(bytes)});
}

HVCORE_INLINE elastic_state::values_by_name elastic_state::parse(std::string_view entries,
                                                                 std::string_view source) const {
  values_by_name values;
  for (detail::record_reader reader(entries); !reader.empty();) {
    const std::string_view name = reader.read_text();
    values[name] = reader.read_text();
    if (!entries_.contains(name)) {
      detail::raise<usage_error>(
          {source, " holds ", detail::in_quotes(name), ", which this program does not track"});
    }
  }
  for (const auto& [name, each] : entries_) {
    if (!values.contains(name)) {
      detail::raise<usage_error>({source, " does not hold ", detail::in_quotes(name)});
    }
    if (!each.load && values[name].size() != each.place.size()) {
      detail::raise<usage_error>({source, " holds ", values[name].size(), " bytes of ",
                                  detail::in_quotes(name), ", but this program has ",
                                  each.place.size()});
    }
  }
  return values;
}

HVCORE_INLINE std::string elastic_state::find_misfit(const detail::commit& candidate,
                                                     int rank) const {
  std::string source = detail::concat({"commit ", candidate.number});
  if (!has_synced_ && candidate.number != 0 && !options_.directory.empty()) {
    detail::append(source, {" in ", detail::in_quotes(options_.directory.string())});
  }
  try {
    static_cast<void>(parse(candidate.entries, source));
    return {};
  } catch (const usage_error& problem) {
    return detail::concat({problem.what(), " (on rank ", rank, ")"});
  }
}

HVCORE_INLINE void elastic_state::apply(const detail::commit& source) {
  values_by_name values = parse(source.entries, "the commit");
  for (const auto& [name, each] : entries_) {
    if (each.load) {
      each.load(values[name]);
    } else {
      detail::copy_bytes(each.place.data(), detail::bytes_in(values[name]).data(),
                         each.place.size());
    }
  }
}

}  // namespace hvcore
