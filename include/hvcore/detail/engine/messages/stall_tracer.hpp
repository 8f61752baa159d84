// Reports messages that have waited too long, with the chain of ranks that wait for each other.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/detail/engine/messages/message.hpp>
#include <hvcore/detail/engine/messages/message_loop.hpp>
#include <hvcore/detail/engine/messages/payload.hpp>

namespace hvcore::detail::messages {

/// A rank with an overdue call asks its peer what that is waiting for, then asks the rank that the
/// answer names, and so on. The trace ends at a rank that does not answer, or at a rank that is
/// already in the chain, which closes a cycle. Only a rank with a pending message answers.
class stall_tracer {
 public:
  struct probe {
    int rank;
    std::uint32_t number;
  };

  stall_tracer(const messenger_context& context, const message_pool& pool)
      : context_(context), settings_(context.connected.settings()), pool_(pool) {}

  /// What a rank says when it is asked what it waits for.
  struct answer {
    int next;
    std::string text;
  };

  /// Says for which call a thread waits. It may be null or a collective.
  void note_awaited(const operation* op) {
    awaited_key_ = op != nullptr && op->is_message() ? op->key : 0;
    awaited_kind_ = op != nullptr ? op->call.header.kind : collective::recv;
  }

  /// A pending call that no thread waits for does not hold this rank up, so it is left out.
  [[nodiscard, gnu::cold]] answer own_wait() const {
    for (const auto& each : pool_.all()) {
      if (each->op != nullptr && is_awaited(*each)) {
        return {awaited_by(*each), describe(*each)};
      }
    }
    if (!traits_of(awaited_kind_).is_message) {
      return {no_rank, concat({"waits in a collective (", traits_of(awaited_kind_).name, ")"})};
    }
    return {no_rank, "is not waiting for any message"};
  }

  /// Looks for overdue calls, at most every few milliseconds. It logs a report that is complete, or
  /// throws it as timeout_error. Returns the probe to send, if there is one.
  std::optional<probe> check(clock::time_point now) {
    if (now >= next_look_) {
      look(now);
    }
    return std::exchange(unsent_, std::nullopt);
  }

  /// Takes the answer to a probe: the sender waits for the rank `next`, as `text` says.
  [[gnu::cold]] void note_answer(std::uint32_t number, int next, std::string_view text) {
    if (!chain_.empty() && number == probes_) {
      add_wait(next, text);
    }
  }

 private:
  // These two stand in place of the next rank of a chain.
  static constexpr int own_stream = -1;
  static constexpr int no_rank = -2;

  /// An asked rank may be asleep for a tenth of a second.
  static constexpr std::chrono::milliseconds patience{400};
  static constexpr std::size_t most_described = 12;

  [[nodiscard]] bool is_awaited(const message& call) const { return call.op->key == awaited_key_; }

  [[nodiscard]] static int awaited_by(const message& call) {
    return call.waits_for_stream ? own_stream : call.peer;
  }

  /// Returns a text such as "waits to send message 'x' to rank 2".
  [[nodiscard, gnu::cold]] std::string describe(const message& call) const {
    return concat({is_awaited(call) ? "waits to " : "has a pending request to ",
                   call.is_send() ? "send " : "receive ", message_label(call.op->call.name.view()),
                   " ", peer_of({.kind = call.op->call.header.kind, .root = call.peer})});
  }

  /// A report is about the call for which a thread waits, or else about the oldest.
  [[nodiscard]] bool comes_before(const message& call, const message* other) const {
    return other == nullptr || is_awaited(call) ||
           (!is_awaited(*other) && call.op->waiting_since < other->op->waiting_since);
  }

  [[gnu::cold]] void look(clock::time_point now) {
    const clock::duration gap = now - next_look_;
    next_look_ = now + std::chrono::milliseconds(20);
    const message* overdue = nullptr;
    const message* traced = nullptr;
    for (const auto& each : pool_.all()) {
      if (operation* const op = each->op) {
        const clock::duration waited = std::min(gap, now - op->waiting_since);
        op->waiting_since += op->suspensions.excuse(waited, op->timeout_or(settings_.timeout));
        overdue = is_overdue(*op, now) && comes_before(*each, overdue) ? each.get() : overdue;
        traced = is_overdue(*op, now) && op->key == traced_key_ ? each.get() : traced;
      }
    }
    if (overdue == nullptr) {
      chain_.clear();
      unsent_.reset();
    } else if (chain_.empty() || traced == nullptr) {
      begin_trace(*overdue);
    } else if (has_ended_ || now >= deadline_) {
      report(*traced, now);
    }
  }

  [[nodiscard]] bool is_overdue(const operation& op, clock::time_point now) const {
    const seconds waited = now - op.waiting_since;
    return exceeds(waited, op.timeout_or(settings_.timeout)) ||
           (!op.stall_reported && exceeds(waited, settings_.stall_warning));
  }

  void begin_trace(const message& overdue) {
    traced_key_ = overdue.op->key;
    is_blocked_ = is_awaited(overdue);
    chain_.assign(1, context_.connected.group().place.rank);
    waits_.clear();
    add_wait(awaited_by(overdue), describe(overdue));
  }

  /// Records the wait of the last rank in the chain.
  void add_wait(int next, std::string_view text) {
    ++probes_;
    if (chain_.size() <= most_described) {
      append(waits_, {" Rank ", chain_.back(), " ", text, "."});
    }
    const auto known = std::ranges::find(chain_, next);
    has_ended_ = next < 0 || next >= context_.connected.group().place.size || known != chain_.end();
    if (!has_ended_) {
      chain_.push_back(next);
      unsent_ = {next, probes_};
      deadline_ = coarse_now() + patience;
    } else if (next == own_stream) {
      waits_ += " Its CUDA stream has not finished the work that it held at the time of that call.";
    } else if (known != chain_.end() && (known != chain_.begin() || is_blocked_)) {
      waits_ += " These waits form a cycle: ";
      for (auto each = known; each != chain_.end(); ++each) {
        append(waits_, {*each, " -> "});
      }
      append(waits_, {next, "."});
    }
  }

  /// A misspelt name leaves a receive and a message that do not match each other.
  [[nodiscard]] std::string unexpected_from(int rank) const {
    for (const auto& each : pool_.all()) {
      if (each->is_unexpected() && (rank == any_rank || each->peer == rank)) {
        return concat({" Rank ", each->peer, " has sent ", message_label(each->text),
                       ", which rank ", chain_.front(), " has not asked for."});
      }
    }
    return {};
  }

  void report(const message& overdue, clock::time_point now) {
    const seconds waited = now - overdue.op->waiting_since;
    if (!has_ended_) {
      append(waits_, {" Rank ", chain_.back(), " is not waiting for any message, so it is ",
                      "busy, stopped or in a collective."});
    }
    const std::string text = concat(
        {"rank ", chain_.front(), " has waited ", seconds_text(waited.count()), " in ",
         traits_of(overdue.op->call.header.kind).name, ".", waits_, unexpected_from(overdue.peer)});
    chain_.clear();
    if (exceeds(waited, overdue.op->timeout_or(settings_.timeout))) {
      raise<timeout_error>(
          {"timeout: ", text, " ", overdue.op->explain_timeout(settings_.timeout)});
    }
    for (const auto& each : pool_.all()) {
      if (each->op != nullptr && is_overdue(*each->op, now)) {
        each->op->stall_reported = true;
      }
    }
    const std::string line =
        concat({"stall: ", text, subgroup_note(context_.connected.group().origin)});
    context_.connected.log()(log_level::warning, line);
    if (context_.timeline.is_on()) {
      context_.timeline.record_report("stall", line);
    }
  }

  messenger_context context_;
  const config& settings_;
  const message_pool& pool_;
  std::uint64_t awaited_key_ = 0;  // It is 0 unless a thread waits for a message.
  collective awaited_kind_ = collective::recv;
  clock::time_point next_look_{};

  std::vector<int> chain_;  // The ranks of the current trace, or empty. Each waits for the next.
  std::uint64_t traced_key_ = 0;
  std::string waits_;
  bool is_blocked_ = false;  // A thread waits for the traced call.
  bool has_ended_ = false;
  std::uint32_t probes_ = 0;
  std::optional<probe> unsent_;
  clock::time_point deadline_{};  // For the answer to the last probe.
};

}  // namespace hvcore::detail::messages
