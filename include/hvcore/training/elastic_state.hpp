#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <hvcore/communicator.hpp>
#include <hvcore/training/commit_store.hpp>
#include <hvcore/training/objections.hpp>

namespace hvcore {

namespace detail {

/// Its bytes are an address, which is no state.
template <class T>
concept refers_elsewhere =
    std::is_pointer_v<T> || std::ranges::borrowed_range<T> || requires { typename T::space; };

}  // namespace detail

struct commit_options {
  /// Where rank 0 also writes commits, and a job that starts looks for them. Empty for nowhere.
  std::filesystem::path directory{};

  /// A commit goes to disk only if the last did at least this long ago.
  seconds disk_interval{0};

  /// How many stay on disk. With one there is none to fall back on.
  std::size_t keep_on_disk = 2;
};

/// All that must be the same on every rank for training to go on, and a copy to go back to. Every
/// rank tracks the same names, and commits at the same points. For one thread at a time.
class elastic_state {
 public:
  explicit elastic_state(commit_options options = {}) : options_(std::move(options)) {
    if (options_.keep_on_disk == 0) {
      detail::raise<usage_error>({"commit_options::keep_on_disk is 0; expected at least 1"});
    }
  }

  /// Whatever is tracked must stay where it is. Track everything before the first commit or sync.
  template <class T>
  void track(const std::string& name, const tensor_view<T>& tensor) {
    static_assert(!std::is_const_v<T>, "hvcore: tracked state must not be const");
    if (!tensor.is_contiguous()) {
      detail::raise<usage_error>({"the state ", detail::in_quotes(name), " is not contiguous"});
    }
    add(name, {.place = {reinterpret_cast<std::byte*>(tensor.data()), tensor.size_bytes()}});
  }

  /// A number, or a struct of them.
  template <class T>
    requires(!detail::refers_elsewhere<T>)
  void track(const std::string& name, T& value) {
    static_assert(std::is_trivially_copyable_v<T>,
                  "hvcore: track a tensor_view of it, or give functions to save and load it");
    track(name, tensor_view<T>(&value, {}));
  }

  /// Anything else, such as a tensor on a GPU. `load` gets what `save` returned.
  void track(const std::string& name, std::function<std::string()> save,
             std::function<void(std::string_view)> load) {
    if (!save || !load) {
      detail::raise<usage_error>({"the state ", detail::in_quotes(name), " needs both functions"});
    }
    add(name, {.save = std::move(save), .load = std::move(load)});
  }

  /// How many commits lie behind the copy, those of earlier runs included.
  [[nodiscard]] std::uint64_t commit_count() const { return kept_ ? kept_->number : 0; }

  /// Keeps a copy. It involves no other rank. If it cannot write the disk it throws resource_error,
  /// but the copy has been kept.
  void commit() {
    // One that comes before the disk has been read must not outrank what is there.
    const bool counts = has_synced_ || options_.directory.empty();
    keep_copy(counts ? commit_count() + 1 : 0);
    if (!written_at_ || std::chrono::steady_clock::now() - *written_at_ >= options_.disk_interval) {
      flush();
    }
  }

  /// Writes the copy to disk now, if `disk_interval` has held it back.
  void flush() {
    if (is_writer_ && kept_ && kept_->number != on_disk_) {
      detail::commit_store(options_.directory).write(*kept_, options_.keep_on_disk);
      written_at_ = std::chrono::steady_clock::now();
      on_disk_ = kept_->number;
    }
  }

  /// Goes back to the copy.
  void restore() {
    if (!kept_) {
      detail::raise<usage_error>({"there is no commit to restore"});
    }
    apply(parse(kept_->entries, "the commit"));
  }

  /// Collective. Gives every rank the newest commit that any has, and restores it. At the start
  /// that is the newest on disk, or else rank 0's present values.
  template <class Backend>
  void sync(communicator<Backend>& comm) {
    is_writer_ = false;
    const std::string problem =
        comm.broadcast_bytes(comm.rank() == 0 && !has_synced_ ? begin(comm.settings()) : "",
                             {.name = "hvcore.sync.problem"});
    if (!problem.empty()) {
      throw resource_error(problem);
    }
    const std::uint64_t own = kept_ ? kept_->number + 1 : 0;
    const auto all = comm.allgather(tensor_view(&own, 1), {.name = "hvcore.sync.count"});
    const std::uint64_t* const newest = std::max_element(all.data(), all.data() + all.size());
    const auto root = static_cast<int>(newest - all.data());
    std::string entries = comm.broadcast_bytes(comm.rank() == root && kept_ ? kept_->entries : "",
                                               {.name = "hvcore.sync.state", .root = root});
    apply(parse_on_all(comm, entries, *newest - 1));
    kept_ = detail::commit{*newest - 1, std::move(entries)};
    has_synced_ = true;
    is_writer_ = comm.rank() == 0 && !options_.directory.empty();
  }

 private:
  struct entry {
    mutable_bytes place{};
    std::function<std::string()> save{};
    std::function<void(std::string_view)> load{};
  };

  using values_by_name = std::map<std::string_view, std::string_view>;

  void add(const std::string& name, entry added) {
    if (kept_ || !entries_.emplace(name, std::move(added)).second) {
      detail::raise<usage_error>({"the state ", detail::in_quotes(name), " is tracked ",
                                  kept_ ? "after the first commit or sync" : "twice"});
    }
  }

  /// Returns what went wrong, if anything.
  std::string begin(const config& settings) try {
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

  /// All that can throw comes before the old copy is overwritten.
  void keep_copy(std::uint64_t number) {
    std::vector<std::string> saved;
    std::size_t size = 0;
    for (const auto& [name, each] : entries_) {
      size += 2 * sizeof(std::uint64_t) + name.size() + each.place.size() +
              saved.emplace_back(each.save ? each.save() : "").size();
    }
    detail::commit fresh;
    std::string& bytes = kept_ ? kept_->entries : fresh.entries;
    bytes.reserve(size);
    bytes.clear();
    auto next = saved.begin();
    for (const auto& [name, each] : entries_) {
      const std::string_view value = each.save ? *next : detail::text_in(each.place);
      for (const std::string_view field : {std::string_view(name), value}) {
        bytes.append(detail::text_in(detail::bytes_of(std::uint64_t{field.size()}))).append(field);
      }
      ++next;
    }
    kept_.emplace(detail::commit{number, std::move(bytes)});
  }

  /// If one rank alone objected, the others would take it for lost and go on.
  template <class Backend>
  values_by_name parse_on_all(communicator<Backend>& comm, std::string_view entries,
                              std::uint64_t number) const {
    const bool is_from_disk = !has_synced_ && number != 0 && !options_.directory.empty();
    const detail::text source = detail::concat(
        {"commit ", number, is_from_disk ? " in " : "",
         is_from_disk ? detail::in_quotes(options_.directory.string()) : detail::text()});
    values_by_name values;
    std::string objection;
    try {
      values = parse(entries, source);
    } catch (const usage_error& problem) {
      objection = detail::concat({problem.what(), " (on rank ", comm.rank(), ")"}).str();
    }
    detail::raise_first_objection<usage_error>(comm, "hvcore.sync.fit", objection);
    return values;
  }

  /// Throws unless the names and sizes are this program's.
  [[nodiscard]] values_by_name parse(std::string_view entries, std::string_view source) const {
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

  void apply(values_by_name values) {
    for (const auto& [name, each] : entries_) {
      if (each.load) {
        each.load(values[name]);
      } else {
        detail::copy_bytes(each.place.data(), detail::bytes_in(values[name]).data(),
                           each.place.size());
      }
    }
  }

  commit_options options_;
  std::map<std::string, entry, std::less<>> entries_;
  std::optional<detail::commit> kept_;
  bool has_synced_ = false;
  bool is_writer_ = false;
  std::uint64_t on_disk_ = 0;  // The last that this rank read or wrote.
  std::optional<std::chrono::steady_clock::time_point> written_at_;
};

}  // namespace hvcore
