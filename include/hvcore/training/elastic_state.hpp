// The training state that an elastic job checkpoints, and to which it returns after losing a rank.
#pragma once

#include <algorithm>
#include <array>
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

#include <hvcore/communicator.hpp>
#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/detail/training/commit.hpp>
#include <hvcore/detail/transport/all_or_none.hpp>

namespace hvcore {

namespace detail {

/// A pointer or a view. Its own bytes are an address, so saving them would not save any state.
template <class T>
concept refers_elsewhere =
    std::is_pointer_v<T> || std::ranges::borrowed_range<T> || requires { typename T::space; };

template <class Backend>
class elastic_run;

}  // namespace detail

/// Controls whether and how an elastic_state writes its commits (checkpoints) to disk.
struct commit_options {
  /// The directory to which rank 0 writes commits, and from which a job resumes when it starts. It
  /// is created if it is missing. If this is empty, commits are kept only in memory.
  std::filesystem::path directory{};

  /// A commit is written to disk only if the previous write was at least this long ago.
  seconds disk_interval{0};

  /// How many commits stay on disk, at least 1. With 1, a damaged file leaves nothing to resume
  /// from.
  std::size_t keep_on_disk = 2;
};

/// Tracks the variables that must be equal on all ranks for training to go on, and keeps a copy of
/// them from the last commit.
///
/// Every rank must track the same names, and commit at the same points of its program. Only one
/// thread at a time may use the object.
class elastic_state {
 public:
  /// Throws usage_error if `options.keep_on_disk` is 0. The disk is not read before sync().
  explicit elastic_state(commit_options options = {}) : options_(std::move(options)) {
    if (options_.keep_on_disk == 0) {
      detail::raise<usage_error>({"commit_options::keep_on_disk is 0; expected at least 1"});
    }
  }

  /// Tracks a contiguous tensor in host memory, which must stay at its address while the state is
  /// in use. Every overload throws usage_error if the name is already tracked, or if it is called
  /// after the first commit() or sync().
  template <class T>
  void track(const std::string& name, const tensor_view<T>& tensor) {
    static_assert(!std::is_const_v<T>, "hvcore: tracked state must not be const");
    if (!tensor.is_contiguous()) {
      detail::raise<usage_error>({"the state ", detail::in_quotes(name), " is not contiguous"});
    }
    add(name, {.place = {reinterpret_cast<std::byte*>(tensor.data()), tensor.size_bytes()}});
  }

  /// Tracks a number, or a trivially copyable struct of numbers, which must stay at its address
  /// while the state is in use.
  template <class T>
    requires(!detail::refers_elsewhere<T>)
  void track(const std::string& name, T& value) {
    static_assert(std::is_trivially_copyable_v<T>,
                  "hvcore: track a tensor_view of it, or give functions to save and load it");
    track(name, tensor_view<T>(&value, {}));
  }

  /// Tracks anything else, such as a tensor on a GPU. A commit calls `save`. Restoring the commit,
  /// on this or another rank, calls `load` with the bytes that `save` returned.
  void track(const std::string& name, std::function<std::string()> save,
             std::function<void(std::string_view)> load) {
    if (!save || !load) {
      detail::raise<usage_error>({"the state ", detail::in_quotes(name), " needs both functions"});
    }
    add(name, {.save = std::move(save), .load = std::move(load)});
  }

  /// Returns the number of commits so far, including those of the earlier runs that this job has
  /// resumed from.
  [[nodiscard]] std::uint64_t commit_count() const { return kept_ ? kept_->number : 0; }

  /// Copies all tracked variables. Rank 0 also writes the copy to disk, as the options say. If that
  /// fails it throws resource_error, but keeps the copy in memory.
  ///
  /// It does not communicate, except in two cases inside run_elastic(). On a GPU backend that can
  /// shrink, it first waits until the collectives of all ranks have succeeded on their GPUs. If
  /// HVCORE_GROWTH is set, it ends with a collective, and leaves the training function by an
  /// exception if the job has to resize.
  void commit();

  /// Writes the last commit to disk if `disk_interval` has held it back. Only rank 0 writes, and
  /// only after sync(). Throws resource_error if writing fails.
  void flush();

  /// Overwrites the tracked variables with the last commit, without communicating.
  /// Throws usage_error if there has been no commit() or sync().
  void restore();

  /// Gives every rank the newest commit that any rank has, and restores it. At the start of a job
  /// that is the newest commit on disk, or else the current values of rank 0. Every rank must call
  /// it.
  ///
  /// All ranks throw resource_error if the directory or its commits are unusable. They throw
  /// usage_error, and change no variable, if the commit's names or sizes are not those that some
  /// rank tracks.
  template <class Backend>
  void sync(communicator<Backend>& comm) {
    is_writer_ = false;
    const bool starts_the_job = comm.rank() == 0 && !has_synced_;
    const std::string problem = comm.broadcast_bytes(
        starts_the_job ? find_first_commit(comm.settings()) : "", {.name = "hvcore.sync.problem"});
    if (!problem.empty()) {
      throw resource_error(problem);
    }

    // A rank reports the number of its commit plus one, the commit's size, and whether it has just
    // resized. All are 0 if it has no commit.
    using summary = std::array<std::uint64_t, 3>;
    const std::uint64_t has_resized = std::exchange(has_resized_, false) ? 1 : 0;
    const summary own =
        kept_ ? summary{kept_->number + 1, kept_->entries.size(), has_resized} : summary{};
    const auto all = comm.allgather(tensor_view(own.data(), {1, 3}), {.name = "hvcore.sync.count"});
    const auto summary_of = [&](int rank) {
      return all.data() + own.size() * static_cast<std::size_t>(rank);
    };
    int root = 0;
    bool all_have_it = true;
    for (int rank = 0; rank < comm.size(); ++rank) {
      root = summary_of(rank)[0] > summary_of(root)[0] ? rank : root;
      all_have_it = all_have_it && summary_of(rank)[0] == own[0] && summary_of(rank)[2] != 0;
    }
    if (all_have_it) {
      restore();
    } else {
      take_commit_of(root, summary_of(root)[0] - 1, summary_of(root)[1], comm);
    }
    has_synced_ = true;
    is_writer_ = comm.rank() == 0 && !options_.directory.empty();
  }

 private:
  template <class Backend>
  friend class detail::elastic_run;

  /// A tracked variable. It has either a place in memory or the two functions.
  struct entry {
    mutable_bytes place{};
    std::function<std::string()> save{};
    std::function<void(std::string_view)> load{};
  };

  using values_by_name = std::map<std::string_view, std::string_view>;

  /// Gives every rank the commit of `root`, which has that `number` and `size`, and restores it.
  template <class Backend>
  void take_commit_of(int root, std::uint64_t number, std::size_t size,
                      communicator<Backend>& comm) {
    detail::commit shared{number, {}};
    shared.entries.reserve(size + sizeof(number));  // export_commit() appends the number.
    if (comm.rank() == root && kept_) {
      shared.entries += kept_->entries;
    }
    shared.entries.resize(size);
    comm.broadcast(tensor_view(shared.entries), {.name = "hvcore.sync.state", .root = root});

    // All ranks must throw together. If one threw alone, the others would treat it as lost and go
    // on without it.
    detail::raise_first_problem<usage_error>(
        comm.allgather_bytes(find_misfit(shared, comm.rank()), {.name = "hvcore.sync.fit"}));
    apply(shared);
    kept_ = std::move(shared);
  }

  void add(const std::string& name, entry added);

  /// Returns a line with the name and the size of each tracked variable.
  [[nodiscard]] std::string describe() const;

  /// Calls `use` with the last commit, in the form that a newcomer passes to import_commit().
  void export_commit(detail::function_ref<void(std::string_view)> use);
  void import_commit(std::string bytes);

  /// Makes sure that this rank has a commit to start the job from, preferably the newest on disk.
  /// Returns an error message, or an empty string if it succeeded.
  std::string find_first_commit(const config& settings);

  /// Replaces the kept commit by a copy of the tracked variables. If it throws, the old one stays.
  void keep_copy(std::uint64_t number);

  /// Splits the entries of a commit into their values. Throws a usage_error that starts with
  /// `source` unless their names and sizes are those of the tracked variables.
  [[nodiscard]] values_by_name parse(std::string_view entries, std::string_view source) const;

  /// Returns the message of the error that parse() would throw on this rank, or an empty string.
  [[nodiscard]] std::string find_misfit(const detail::commit& candidate, int rank) const;

  /// Overwrites the tracked variables with the values in `source`.
  void apply(const detail::commit& source);

  commit_options options_;
  std::map<std::string, entry, std::less<>> entries_;
  std::function<void()> confirm_results_;  // If it is set, it throws unless a commit is safe.
  std::function<void()> after_commit_;     // If it is set, it throws if the job has to resize.
  std::optional<detail::commit> kept_;
  bool has_synced_ = false;
  bool has_resized_ = false;  // A resize has left all ranks with the kept commit.
  bool is_writer_ = false;
  std::uint64_t on_disk_ = 0;  // The number of the last commit that this rank read or wrote.
  std::optional<std::chrono::steady_clock::time_point> written_at_;
};

}  // namespace hvcore

#if !defined(HVCORE_SEPARATE_COMPILATION)
#include <hvcore/detail/impl/elastic_state.hpp>
#endif
