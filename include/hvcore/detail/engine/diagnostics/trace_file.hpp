// The file of the timeline.
#pragma once

#include <fcntl.h>
#include <sched.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>

#include <hvcore/detail/os/clock.hpp>
#include <hvcore/detail/os/file.hpp>
#include <hvcore/detail/support/record.hpp>
#include <hvcore/log.hpp>

namespace hvcore::detail {

/// A JSON array of trace events to which all ranks append. Each write takes a file lock, overwrites
/// the closing bracket and ends with a new one, so the file stays valid if a rank dies between
/// writes. If it dies during one, the next rank to write repairs the file.
///
/// A communicator shares this object with its subgroups. It is thread-safe.
class trace_file {
 public:
  [[nodiscard]] bool is_open() const { return open_.load(std::memory_order_acquire); }

  /// Counts the calls of open().
  [[nodiscard]] int generation() const { return generation_.load(std::memory_order_relaxed); }

  /// Tracks count from 1, because Perfetto replaces a thread id of 0 by the process id.
  int new_track() { return tracks_.fetch_add(1, std::memory_order_relaxed) + 1; }

  /// Returns the nanoseconds from the start of the trace to `moment`.
  [[nodiscard]] std::int64_t time_of(clock::time_point moment) const {
    const std::int64_t since_origin = std::chrono::nanoseconds(moment.time_since_epoch()).count() -
                                      origin_.load(std::memory_order_relaxed);
    return since_origin < 0 ? 0 : since_origin;
  }

  /// Ranks that pass the same `token` share the file, and the first of them empties it. `origin` is
  /// the start of the trace on this host's clock. Throws resource_error.
  [[gnu::cold]] void open(const std::string& path, std::uint64_t token, std::int64_t origin) {
    const std::lock_guard lock(mutex_);
    close_locked();
    path_ = std::string_view(path);
    // Without O_NONBLOCK, opening a FIFO would wait for a reader.
    file_ = file_descriptor(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666));
    const std::string first_line =
        concat({R"([{"ph":"M","pid":0,"name":"hvcore_run","args":{"token":")", token, R"("}})"});
    if (!file_ || !lock_file(long_lock_wait) || !begin_with(first_line)) {
      const int code = errno;
      file_ = {};
      raise<resource_error>(
          {"cannot write the timeline to ", in_quotes(path), ": ", system_message(code)});
    }
    ::flock(file_.get(), LOCK_UN);
    token_ = token;
    origin_.store(origin, std::memory_order_relaxed);
    generation_.fetch_add(1, std::memory_order_relaxed);
    open_.store(true, std::memory_order_release);
  }

  /// Returns what another process on this host needs to join() the trace, or nothing if it is
  /// closed.
  [[nodiscard, gnu::cold]] std::string identity() {
    const std::lock_guard lock(mutex_);
    std::string record;
    if (file_) {
      write_text(record, path_);
      write_value(record, token_);
      write_value(record, origin_.load(std::memory_order_relaxed));
    }
    return record;
  }

  /// Opens a trace that is under way, and keeps its events. As in write(), a failure is only
  /// logged.
  [[gnu::cold]] void join(std::string_view trace_identity, const logger& log) {
    record_reader fields(trace_identity);
    const std::string path(fields.read_text());
    const auto token = fields.read_value<std::uint64_t>();
    try {
      open(path, token, fields.read_value<std::int64_t>());
    } catch (const resource_error& problem) {
      log(log_level::error, problem.what());
    }
  }

  /// Drops the events that write() has not written.
  [[gnu::cold]] void close() {
    const std::lock_guard lock(mutex_);
    close_locked();
  }

  /// Keeps `events` for the next write(), unless they belong to another `generation`. Each event
  /// starts with a comma and a newline, and contains no other newline.
  [[gnu::cold]] void add(std::string_view events, int generation) {
    const std::lock_guard lock(mutex_);
    if (file_ && generation == this->generation()) {
      append(unwritten_, {events});
    }
  }

  /// Writes the events of all communicators, and returns true. If another rank holds the lock and
  /// `must_write` is false, it may return false instead. A failure is logged and ends the trace.
  [[gnu::cold]] bool write(bool must_write, const logger& log) {
    const std::lock_guard lock(mutex_);
    if (unwritten_.empty()) {
      return true;
    }
    must_write = must_write || unwritten_.size() > most_unwritten;
    const bool locked = lock_file(must_write ? long_lock_wait : short_lock_wait);
    if (!locked && errno == EWOULDBLOCK && !must_write) {
      return false;
    }
    append(unwritten_, {closing});
    if (locked && append_locked(unwritten_)) {
      ::flock(file_.get(), LOCK_UN);
    } else {
      const int code = errno;
      log(log_level::error,
          concat({"the timeline in ", in_quotes(path_), " ends here: ", system_message(code)}));
      close_locked();
    }
    unwritten_.clear();
    return true;
  }

 private:
  static constexpr std::string_view closing = "\n]\n";
  static constexpr std::size_t most_unwritten = 1 << 22;

  // The rank that holds the lock may be stopped, so every wait for the lock has a limit.
  static constexpr std::chrono::microseconds short_lock_wait{500};
  static constexpr std::chrono::microseconds long_lock_wait{1'000'000};

  [[nodiscard]] bool lock_file(std::chrono::microseconds limit) const {
    const clock::time_point deadline = clock::now() + limit;
    while (::flock(file_.get(), LOCK_EX | LOCK_NB) != 0) {
      if (errno != EWOULDBLOCK || clock::now() >= deadline) {
        return false;
      }
      ::sched_yield();
    }
    return true;
  }

  [[nodiscard]] bool write_at(off_t offset, std::string_view text) const {
    if (static_cast<std::size_t>(offset) + text.size() > file_size_limit()) {
      errno = EFBIG;
      return false;
    }
    while (!text.empty()) {
      const ssize_t written = retry_interrupted(
          [&] { return ::pwrite(file_.get(), text.data(), text.size(), offset); });
      if (written <= 0) {
        return false;
      }
      text.remove_prefix(static_cast<std::size_t>(written));
      offset += written;
    }
    return true;
  }

  [[nodiscard, gnu::cold]] bool begin_with(const std::string& first_line) const {
    std::string found;
    found.resize(first_line.size());
    if (::pread(file_.get(), found.data(), found.size(), 0) < 0) {
      return false;
    }
    return std::string_view(found) == first_line ||
           (::ftruncate(file_.get(), 0) == 0 && write_at(0, concat({first_line, closing})));
  }

  /// Returns where the last whole event ends, or -1. If a rank has died in the middle of a write,
  /// this cuts off the event that it may have torn.
  [[nodiscard]] off_t end_of_events() const {
    std::array<char, 4096> block;  // NOLINT(*-member-init)
    const off_t size = ::lseek(file_.get(), 0, SEEK_END);
    for (off_t end = size; end > 1;) {
      const off_t start = std::max<off_t>(0, end - std::ssize(block));
      const auto length = static_cast<std::size_t>(end - start);
      if (::pread(file_.get(), block.data(), length, start) != end - start) {
        return -1;
      }
      const std::string_view text(block.data(), length);
      if (end == size && text.ends_with(closing)) {
        return size - std::ssize(closing);
      }
      if (const std::size_t last = text.rfind(",\n"); last != std::string_view::npos) {
        const off_t cut = start + static_cast<off_t>(last);
        return ::ftruncate(file_.get(), cut) == 0 ? cut : -1;
      }
      end = start + 1;  // The blocks overlap, since a separator may straddle two.
    }
    errno = EIO;
    return -1;
  }

  [[nodiscard]] bool append_locked(std::string_view text) const {
    const off_t end = end_of_events();
    if (end < 0) {
      return false;
    }
    if (write_at(end, text)) {
      return true;
    }
    // The disk is probably full. Restore the closing bracket, so that the file stays valid.
    const int code = errno;
    static_cast<void>(::ftruncate(file_.get(), end) == 0 && write_at(end, closing));
    errno = code;
    return false;
  }

  void close_locked() {
    open_.store(false, std::memory_order_relaxed);
    if (file_) {
      ::flock(file_.get(), LOCK_UN);  // A forked child may keep the description open.
    }
    file_ = {};
    unwritten_.clear();
  }

  std::mutex mutex_;
  file_descriptor file_;
  std::string path_;
  std::string unwritten_;
  std::uint64_t token_ = 0;
  std::atomic<bool> open_ = false;
  std::atomic<int> generation_ = 0;
  std::atomic<int> tracks_ = 0;
  std::atomic<std::int64_t> origin_ = 0;
};

}  // namespace hvcore::detail
