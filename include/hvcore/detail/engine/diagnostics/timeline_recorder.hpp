// Writes a communicator's events to the timeline, in Chrome's trace event format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include <hvcore/detail/engine/diagnostics/trace_file.hpp>
#include <hvcore/detail/engine/operation.hpp>
#include <hvcore/detail/interface/group_info.hpp>
#include <hvcore/detail/negotiation/mismatch.hpp>
#include <hvcore/detail/support/json.hpp>

namespace hvcore::detail {

/// In the trace each rank appears as a process, with a thread for each of its communicators and an
/// asynchronous track for each name. Only the holder of the progress token uses the recorder, and
/// it records events only while is_on().
class timeline_recorder {
 public:
  timeline_recorder(const group_origin& origin, int rank, const logger& log)
      : origin_(origin),
        file_(*origin_.file),
        process_(origin_.root_rank(rank)),
        track_(file_.new_track()),
        log_(log) {}

  [[nodiscard]] bool is_on() const { return file_.is_open(); }

  [[gnu::cold]] void record_submission(const operation& op) {
    if (!is_recorded(op)) {
      return;
    }
    begin_call_event('b', op, op.submitted_at);
    append(events_, {R"(,"args":{"call":)"});
    append_json_string(events_, description_of(op.call));
    append(events_, {"}}"});
  }

  [[gnu::cold]] void record_completion(const operation& op, clock::time_point when) {
    if (!is_recorded(op)) {
      return;
    }
    begin_call_event('e', op, when);
    if (op.error) {
      append(events_, {R"(,"args":{"error":)"});
      append_json_string(events_, op.error->what);
      append(events_, {"}"});
    }
    append(events_, {"}"});
  }

  [[gnu::cold]] void record_wait(int rank, clock::time_point from, clock::time_point to) {
    begin_span(concat({"waiting for rank ", origin_.root_rank(rank)}), from, to);
    append(events_, {"}"});
  }

  [[gnu::cold]] void record_transfer(collective kind, std::size_t tensors, std::size_t bytes,
                                     clock::time_point from) {
    begin_span(traits_of(kind).name, from, clock::now());
    append(events_, {R"(,"args":{"tensors":)", tensors, R"(,"bytes":)", bytes, "}}"});
    flush_if_long();
  }

  /// Records a stall or a failure.
  [[gnu::cold]] void record_report(std::string_view what, std::string_view report) {
    begin_event('i', what, clock::now());
    append(events_, {R"(,"s":"p","args":{"report":)"});
    append_json_string(events_, report);
    append(events_, {"}}"});
  }

  /// Hands the events to the file, so that any communicator's next flush() writes them. Call this
  /// before a caller can see that its call has finished, since it may stop the timeline at once.
  void publish() {
    if (!events_.empty()) {
      file_.add(events_, generation_);
      unflushed_ += events_.size();
      events_.clear();
    }
  }

  /// Call this before the rank sleeps or returns to its caller, so that a crash or a hang loses no
  /// events. Unless `must_write` is set, they are kept for later if another rank is writing.
  void flush(bool must_write = false) {
    if (!events_.empty() || unflushed_ != 0 || must_write) {
      write(must_write);
    }
  }

 private:
  /// A call that starts or stops the timeline would have only one of its two ends in it.
  static bool is_recorded(const operation& op) {
    return op.call.header.kind != collective::start_timeline &&
           op.call.header.kind != collective::stop_timeline;
  }

  [[gnu::cold]] void write(bool must_write) {
    publish();
    unflushed_ = file_.write(must_write, log_) ? 0 : unflushed_;
  }

  void flush_if_long() {
    if (events_.size() + unflushed_ > 65536) {
      flush();
    }
  }

  /// The format counts microseconds, so this writes three decimal places.
  [[gnu::cold]] void append_time(std::int64_t nanoseconds) {
    append(events_, {nanoseconds / 1000, ".", nanoseconds / 100 % 10, nanoseconds / 10 % 10,
                     nanoseconds % 10});
  }

  /// Starts a newly opened file with the names of this process and thread.
  [[gnu::cold]] void write_metadata() {
    events_.clear();
    const std::string who = concat({",\n", R"({"ph":"M","pid":)", process_, R"(,"tid":)", track_});
    const std::string track = track_ == 1 ? "communicator" : concat({"subgroup ", track_ - 1});
    append(events_, {who, R"(,"name":"process_name","args":{"name":"rank )", process_, R"("}})",
                     who, R"(,"name":"thread_name","args":{"name":")", track, R"("}})"});
  }

  [[gnu::cold]] void begin_event(char phase, std::string_view name, clock::time_point when) {
    if (std::exchange(generation_, file_.generation()) != file_.generation()) {
      write_metadata();
    }
    append(events_, {",\n", R"({"ph":")", std::string_view(&phase, 1), R"(","pid":)", process_,
                     R"(,"tid":)", track_, R"(,"ts":)"});
    append_time(file_.time_of(when));
    append(events_, {R"(,"name":)"});
    append_json_string(events_, name);
  }

  void begin_span(std::string_view name, clock::time_point from, clock::time_point to) {
    begin_event('X', name, from);
    append(events_, {R"(,"dur":)"});
    append_time(file_.time_of(to) - file_.time_of(from));
  }

  void begin_call_event(char phase, const operation& op, clock::time_point when) {
    const std::string_view name = op.call.name.view();
    begin_event(phase, name.empty() ? traits_of(op.call.header.kind).name : name, when);
    // A key is unique among a communicator's pending calls.
    append(events_, {R"(,"cat":"call","id2":{"local":")", track_, ":", op.key, R"("})"});
  }

  const group_origin& origin_;
  trace_file& file_;
  int process_;
  int track_;
  const logger& log_;
  int generation_ = 0;
  std::string events_;
  std::size_t unflushed_ = 0;  // The bytes that have been published but not written.
};

}  // namespace hvcore::detail
