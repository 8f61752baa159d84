#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/engine/operation.hpp>
#include <hvcore/engine/timeline/trace_file.hpp>
#include <hvcore/negotiation/mismatch.hpp>
#include <hvcore/support/json.hpp>

namespace hvcore::detail {

/// What a subgroup inherits of the communicator that it came from.
struct lineage {
  std::shared_ptr<trace_file> file{new trace_file};
  std::vector<int> root_ranks{};  ///< By rank: its rank in the first ancestor. Empty in that one.
  std::vector<int> parent_ranks{};
  bool is_replacement = false;

  [[nodiscard]] int root_rank(int rank) const {
    const auto index = static_cast<std::size_t>(rank);
    return index < root_ranks.size() ? root_ranks[index] : rank;
  }
};

/// Turns what one communicator does into Chrome trace events. Each rank is a process, with a
/// thread for each of its communicators and an asynchronous track for each name. Only the driver
/// uses it, and only if is_on().
class recorder {
 public:
  recorder(lineage ancestry, int rank, const logger& log)
      : ancestry_(std::move(ancestry)),
        file_(*ancestry_.file),
        process_(ancestry_.root_rank(rank)),
        track_(file_.new_track()),
        log_(log) {}

  [[nodiscard]] bool is_on() const { return file_.is_open(); }
  [[nodiscard]] const lineage& ancestry() const { return ancestry_; }

  [[gnu::cold]] void submitted(const operation& op) {
    begin_call_event('b', op, op.submitted_at);
    events_ += R"(,"args":{"call":)";
    append_json_string(events_, summary_of(op.call));
    events_ += "}}";
  }

  [[gnu::cold]] void finished(const operation& op, clock::time_point when) {
    begin_call_event('e', op, when);
    if (op.error) {
      events_ += R"(,"args":{"error":)";
      append_json_string(events_, op.error->what);
      events_ += '}';
    }
    events_ += '}';
  }

  [[gnu::cold]] void waited(int rank, clock::time_point from, clock::time_point to) {
    begin_span(concat({"waiting for rank ", ancestry_.root_rank(rank)}), from, to);
    events_ += '}';
  }

  [[gnu::cold]] void transferred(collective kind, std::size_t tensors, std::size_t bytes,
                                 clock::time_point from) {
    begin_span(traits_of(kind).name, from, clock::now());
    events_.append({R"(,"args":{"tensors":)", tensors, R"(,"bytes":)", bytes, "}}"});
    flush_if_long();
  }

  /// A stall or a failure.
  [[gnu::cold]] void noted(std::string_view what, std::string_view report) {
    begin_event('i', what, clock::now());
    events_ += R"(,"s":"p","args":{"report":)";
    append_json_string(events_, report);
    events_ += "}}";
  }

  /// Call before the rank sleeps or returns to its caller, so that a crash or a hang loses nothing.
  void flush(bool must_write = false) {
    if (!events_.empty()) {
      file_.write(events_, must_write || events_.size() > most_kept, log_);
    }
  }

 private:
  static constexpr std::size_t most_kept = 1 << 22;

  void flush_if_long() {
    if (events_.size() > most_kept / 64) {
      flush();
    }
  }

  /// Microseconds, to three places.
  void append_time(std::int64_t nanoseconds) {
    events_.append(
        {nanoseconds / 1000, ".", nanoseconds / 100 % 10, nanoseconds / 10 % 10, nanoseconds % 10});
  }

  [[gnu::cold]] void introduce() {
    events_.clear();
    const text who = concat({",\n", R"({"ph":"M","pid":)", process_, R"(,"tid":)", track_});
    const text track = track_ == 0 ? "communicator" : concat({"subgroup ", track_});
    events_.append({who, R"(,"name":"process_name","args":{"name":"rank )", process_, R"("}})", who,
                    R"(,"name":"thread_name","args":{"name":")", track, R"("}})"});
  }

  [[gnu::cold]] void begin_event(char phase, std::string_view name, clock::time_point when) {
    if (std::exchange(generation_, file_.generation()) != file_.generation()) {
      introduce();
    }
    events_.append({",\n", R"({"ph":")", std::string_view(&phase, 1), R"(","pid":)", process_,
                    R"(,"tid":)", track_, R"(,"ts":)"});
    append_time(file_.time_of(when));
    events_ += R"(,"name":)";
    append_json_string(events_, name);
  }

  void begin_span(std::string_view name, clock::time_point from, clock::time_point to) {
    begin_event('X', name, from);
    events_ += R"(,"dur":)";
    append_time(file_.time_of(to) - file_.time_of(from));
  }

  void begin_call_event(char phase, const operation& op, clock::time_point when) {
    const std::string_view name = op.call.name.view();
    begin_event(phase, name.empty() ? traits_of(op.call.header.kind).name : name, when);
    // A key is unique among a communicator's pending calls.
    events_.append({R"(,"cat":"call","id2":{"local":")", track_, ":", op.key, R"("})"});
  }

  lineage ancestry_;
  trace_file& file_;
  int process_;
  int track_;
  const logger& log_;
  int generation_ = 0;
  text events_;
};

}  // namespace hvcore::detail
