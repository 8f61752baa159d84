#pragma once

#include <fcntl.h>
#include <sched.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>

#include <hvcore/log.hpp>
#include <hvcore/platform/clock.hpp>
#include <hvcore/platform/file.hpp>

namespace hvcore::detail {

/// A JSON array of trace events that all ranks add to. Each write goes over the closing bracket
/// and ends with a new one, under a file lock, so the file is whole whenever a rank dies.
/// A communicator shares one with its subgroups. Thread-safe.
class trace_file {
 public:
  [[nodiscard]] bool is_open() const { return open_.load(std::memory_order_acquire); }

  /// Rises with each open().
  [[nodiscard]] int generation() const { return generation_.load(std::memory_order_relaxed); }

  int new_track() { return tracks_.fetch_add(1, std::memory_order_relaxed); }

  /// Nanoseconds on the trace's axis.
  [[nodiscard]] std::int64_t time_of(clock::time_point moment) const {
    const std::int64_t since_origin = std::chrono::nanoseconds(moment.time_since_epoch()).count() -
                                      origin_.load(std::memory_order_relaxed);
    return since_origin < 0 ? 0 : since_origin;
  }

  /// Ranks that pass the same `token` share the file; the first of them empties it. `origin` is
  /// time zero, on this host's clock. Throws resource_error.
  [[gnu::cold]] void open(const std::string& path, std::uint64_t token, std::int64_t origin) {
    const std::lock_guard lock(mutex_);
    close_locked();
    path_ = std::string_view(path);
    // O_NONBLOCK, because opening a FIFO would wait for a reader.
    file_ = file_descriptor(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666));
    const text first_line =
        concat({R"([{"ph":"M","pid":0,"name":"hvcore_run","args":{"token":")", token, R"("}})"});
    if (!file_ || !lock_file(patience) || !begin_with(first_line)) {
      const int code = errno;
      file_ = {};
      raise<resource_error>(
          {"cannot write the timeline to ", in_quotes(path), ": ", system_message(code)});
    }
    ::flock(file_.get(), LOCK_UN);
    origin_.store(origin, std::memory_order_relaxed);
    generation_.fetch_add(1, std::memory_order_relaxed);
    open_.store(true, std::memory_order_release);
  }

  [[gnu::cold]] void close() {
    const std::lock_guard lock(mutex_);
    close_locked();
  }

  /// Writes and clears `events`, each of which starts with a comma. While another rank holds the
  /// lock they are kept for next time, unless `must_write`. A failure is logged and ends the trace.
  [[gnu::cold]] void write(text& events, bool must_write, const logger& log) {
    const std::lock_guard lock(mutex_);
    const bool locked = file_ && lock_file(must_write ? patience : brief_patience);
    if (file_ && !locked && errno == EWOULDBLOCK && !must_write) {
      return;
    }
    events += closing;
    if (locked && append_locked(events)) {
      ::flock(file_.get(), LOCK_UN);
    } else if (file_) {
      const int code = errno;
      log(log_level::error,
          concat({"the timeline in ", in_quotes(path_), " ends here: ", system_message(code)}));
      close_locked();
    }
    events.clear();
  }

 private:
  static constexpr std::string_view closing = "\n]\n";

  // The lock's holder may be stopped, so it is never waited for outright.
  static constexpr std::chrono::microseconds brief_patience{500};
  static constexpr std::chrono::microseconds patience{1'000'000};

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

  [[nodiscard]] bool begin_with(const text& first_line) const {
    text found;
    found.resize(first_line.size());
    if (::pread(file_.get(), found.data(), found.size(), 0) < 0) {
      return false;
    }
    return std::string_view(found) == first_line ||
           (::ftruncate(file_.get(), 0) == 0 && write_at(0, concat({first_line, closing})));
  }

  [[nodiscard]] bool append_locked(std::string_view text) const {
    const off_t end = ::lseek(file_.get(), -static_cast<off_t>(closing.size()), SEEK_END);
    if (end < 0) {
      return false;
    }
    if (write_at(end, text)) {
      return true;
    }
    // A full disk, most likely. Leave the file whole.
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
  }

  std::mutex mutex_;
  file_descriptor file_;
  text path_;
  std::atomic<bool> open_ = false;
  std::atomic<int> generation_ = 0;
  std::atomic<int> tracks_ = 0;
  std::atomic<std::int64_t> origin_ = 0;
};

}  // namespace hvcore::detail
