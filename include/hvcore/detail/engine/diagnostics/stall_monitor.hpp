// The stall monitor notices calls that have waited too long to be matched, and reports which ranks
// are missing which calls.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <hvcore/detail/engine/admission.hpp>
#include <hvcore/detail/engine/collectives/context.hpp>
#include <hvcore/detail/engine/connection.hpp>
#include <hvcore/detail/engine/diagnostics/timeline_recorder.hpp>
#include <hvcore/detail/engine/world_names.hpp>
#include <hvcore/detail/negotiation/mismatch.hpp>
#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/detail/support/record.hpp>
#include <hvcore/detail/transport/gathered_records.hpp>
#include <hvcore/watchdog.hpp>

namespace hvcore::detail {

/// A call that is overdue raises an alarm, which is round_flag::stalled or round_flag::timed_out.
///
/// If rounds still finish, the alarm travels in the next one, and the ranks then compare their
/// pending calls. But a rank with no pending call takes no part in rounds. In that case the round
/// does not finish, and the backend is asked which ranks are absent from it.
class stall_monitor {
 public:
  stall_monitor(const connection& connected, transfer_context& context, const negotiator& calls,
                const admission& admitted, timeline_recorder& timeline)
      : peers_(connected.peers()),
        origin_(connected.group().origin),
        context_(context),
        calls_(calls),
        admitted_(admitted),
        warning_(connected.settings().stall_warning),
        timeout_(connected.settings().timeout),
        log_(connected.log()),
        timeline_(timeline) {}

  /// A joined rank waits for as long as the others train, so its waits count from their last match.
  void note_progress(clock::time_point now) {
    if (admitted_.join() != nullptr) {
      progress_at_ = now;
      admitted_.join()->suspensions = {};
      admitted_.join()->stall_reported = false;
    }
  }

  /// Returns the alarm that is due, or 0. It is cheap, because it looks at most every 4 ms.
  std::uint32_t due_alarm(clock::time_point now) {
    if (now < next_look_) {
      return 0;
    }
    if (suspension_allowance::is_long(now - next_look_, timeout_) ||
        admitted_.has_seen_own_timeout()) {
      excuse_gap(now);
    }
    next_look_ = now + std::chrono::milliseconds(4);
    return find_alarm(now);
  }

  /// Reports the ranks that are absent from the current round, if an alarm is due. It does not
  /// block, and throws timeout_error if that is the alarm.
  [[gnu::cold]] void check_unfinished_round(clock::time_point waiting_since) {
    const clock::time_point now = clock::now();
    const std::uint32_t alarm = due_alarm(now);
    // The round may have only just begun, so it first gets some time to finish.
    const seconds limit =
        alarm == round_flag::timed_out ? expired_->timeout_or(timeout_) : warning_;
    if (alarm == 0 || now - waiting_since < std::min(limit / 4, seconds(1))) {
      return;
    }
    if (probing_since_ < waiting_since) {
      probing_since_ = now;
      probes_ = 0;
    }
    const std::vector<int> absent = peers_.absent_ranks();
    const seconds longest = std::clamp(limit, seconds(1), seconds(5));
    // A round from which no rank is absent should be about to finish. If it does not, although this
    // rank has polled it often and for a while, its messages are being lost.
    if (!absent.empty() || (++probes_ >= fewest_probes && now - probing_since_ >= longest)) {
      probing_since_ = {};
      report_absent(alarm, absent);
    }
  }

  /// All ranks call this after a round in which some rank raised an alarm. `own` is the alarm that
  /// this rank raised, or 0. It throws timeout_error on all ranks if any has timed out.
  [[gnu::cold]] void compare_pending_calls(std::uint32_t own) {
    const gathered_records listings(*context_.host.ops, list_own_calls(own));
    call_list listed;
    std::string timeout_start;
    std::string timeout_end;
    for (int rank = 0; rank < listings.size(); ++rank) {
      record_reader listing(listings[rank]);
      const std::string_view start = listing.read_text();
      const std::string_view end = listing.read_text();
      if (timeout_start.empty()) {
        timeout_start = start;
        timeout_end = end;
      }
      read_calls(listing, listed);
    }
    const std::string body = concat({who_is_missing_what(listed), rejection_notes_});
    if (!timeout_start.empty()) {
      deliver(round_flag::timed_out, concat({timeout_start, ".", body, timeout_end}));
    } else if (own != 0 && find_alarm(coarse_now()) != 0) {
      deliver(round_flag::stalled, concat({headline(), ".", body}));
    }
  }

  /// All ranks call this together. `own` is this rank's latest rejection note, or empty.
  [[gnu::cold]] void share_rejection_notes(std::string_view own) {
    const gathered_records notes(*context_.host.ops, own);
    rejection_notes_.clear();
    std::size_t count = 0;
    for (int rank = 0; rank < notes.size() && count < most_listed; ++rank) {
      if (!notes[rank].empty()) {
        append(rejection_notes_, {" Rank ", rank, " earlier refused ", notes[rank], "."});
        ++count;
      }
    }
  }

 private:
  static constexpr std::size_t most_listed = 6;
  static constexpr int fewest_probes = 24;

  /// The calls that a report is about. The captions point into the ranks' records.
  struct call_list {
    static constexpr std::size_t capacity = 3 * most_listed;

    std::vector<std::uint64_t> keys;
    std::array<std::string_view, capacity> captions;
  };

  [[gnu::cold]] void report_absent(std::uint32_t alarm, std::span<const int> absent) {
    std::string labels;
    std::size_t count = 0;
    for_each_waiting([&](const operation& op) {
      if (++count <= most_listed) {
        append(labels, {count == 1 ? "" : ", ", caption_of(op)});
      }
      return true;
    });
    if (count > most_listed) {
      append(labels, {" and ", count - most_listed, " more"});
    }
    const std::string report =
        concat({headline(), " for ", labels, ": ", absence_text(absent), rejection_notes_});
    deliver(alarm, concat({report, advice_for(alarm)}));
  }

  /// Calls `visit` for the pending calls, oldest first, until it returns false. Rejected calls are
  /// left out, because nobody waits for them.
  [[gnu::noinline]] void for_each_waiting(function_ref<bool(operation&)> visit) const {
    for (operation* op : admitted_.blocked()) {
      if (!op->is_rejected() && !visit(*op)) {
        return;
      }
    }
    for (proposal* call = calls_.oldest(); call != nullptr; call = call->newer) {
      auto& op = static_cast<operation&>(*call);
      if (!op.is_rejected() && !visit(op)) {
        return;
      }
    }
    if (admitted_.join() != nullptr) {
      visit(*admitted_.join());
    }
  }

  /// Leaves the time since the last look out of the age of each call that has waited through it.
  [[gnu::cold]] void excuse_gap(clock::time_point now) {
    for_each_waiting([&](operation& op) {
      const clock::time_point since = start_of_wait(op);
      const clock::duration gap = now - std::max(since, next_look_);
      op.waiting_since = since + op.suspensions.excuse(gap, op.timeout_or(timeout_));
      return true;
    });
  }

  [[nodiscard]] clock::time_point start_of_wait(const operation& op) const {
    return admitted_.join() != nullptr ? std::max(op.waiting_since, progress_at_)
                                       : op.waiting_since;
  }

  [[nodiscard]] seconds age_of(const operation& op, clock::time_point now) const {
    return now - start_of_wait(op);
  }

  /// Also sets `expired_`. If all calls have the same limits, only the oldest need a look.
  [[nodiscard, gnu::cold]] std::uint32_t find_alarm(clock::time_point now) {
    bool has_stalled = false;
    expired_ = nullptr;
    for_each_waiting([&](const operation& op) {
      if (exceeds(age_of(op, now), op.timeout_or(timeout_))) {
        expired_ = &op;
        return false;
      }
      has_stalled = has_stalled || (!op.stall_reported && exceeds(age_of(op, now), warning_));
      return op.stall_reported || admitted_.has_seen_own_timeout();
    });
    if (expired_ != nullptr) {
      return round_flag::timed_out;
    }
    return has_stalled ? round_flag::stalled : 0;
  }

  [[gnu::cold]] static std::string caption_of(const operation& op) {
    return op.is_join() ? "join" : concat({label_of(op.call), " (", description_of(op.call), ")"});
  }

  [[nodiscard, gnu::cold]] std::string absence_text(std::span<const int> absent) const {
    if (absent.empty()) {
      return "no rank is absent, but their messages do not arrive.";
    }
    return concat({"missing on ", name_ranks(origin_, absent),
                   absent.size() == 1 ? ", which has" : ", which have",
                   " no call in progress on this communicator."});
  }

  [[nodiscard, gnu::cold]] std::string headline() const {
    seconds longest{};
    for_each_waiting([&](const operation& op) {
      longest = age_of(op, coarse_now());
      return false;
    });
    return concat(
        {name_ranks(origin_, {&context_.rank, 1}), " has waited ", seconds_text(longest.count())});
  }

  [[nodiscard, gnu::cold]] std::string advice_for(std::uint32_t alarm) const {
    return alarm == round_flag::timed_out ? concat({" ", expired_->explain_timeout(timeout_)}) : "";
  }

  /// Returns a record with the start and the end of a timeout's message, and then this rank's
  /// oldest calls. The start is empty unless this rank has timed out.
  [[nodiscard, gnu::cold]] std::string list_own_calls(std::uint32_t alarm) {
    const bool timed_out = (find_alarm(coarse_now()) & alarm & round_flag::timed_out) != 0;
    std::string record;
    write_text(record, timed_out ? headline() : "");
    write_text(record, timed_out ? advice_for(round_flag::timed_out) : "");
    std::size_t count = 0;
    for_each_waiting([&](const operation& op) {
      write_value(record, op.key);
      write_text(record, caption_of(op));
      return ++count < most_listed;
    });
    return record;
  }

  [[gnu::cold]] static void read_calls(record_reader& listing, call_list& listed) {
    while (!listing.empty() && listed.keys.size() < call_list::capacity) {
      const auto key = listing.read_value<std::uint64_t>();
      const std::string_view caption = listing.read_text();
      bool is_new = true;
      for (const std::uint64_t known : listed.keys) {
        is_new = is_new && known != key;
      }
      if (is_new) {
        listed.captions[listed.keys.size()] = caption;
        listed.keys.push_back(key);
      }
    }
  }

  /// All ranks call this together, with the same list.
  [[gnu::cold]] std::string who_is_missing_what(const call_list& listed) {
    constexpr char has_it = 'y';
    constexpr char lacks_it = 'n';
    std::string own(listed.keys.size(), admitted_.join() != nullptr ? '-' : lacks_it);
    for_each_waiting([&](const operation& op) {
      for (std::size_t i = 0; i < listed.keys.size(); ++i) {
        own[i] = listed.keys[i] == op.key ? has_it : own[i];
      }
      return true;
    });
    const gathered_records answers(*context_.host.ops, own);
    std::string out;
    for (std::size_t i = 0; i < listed.keys.size(); ++i) {
      const auto ranks_that = [&](char answer) {
        std::vector<int> ranks;
        for (int rank = 0; rank < answers.size(); ++rank) {
          if (answers[rank][i] == answer) {
            ranks.push_back(rank);
          }
        }
        return ranks;
      };
      if (const std::vector<int> missing = ranks_that(lacks_it); !missing.empty()) {
        append(out, {"\n  ", listed.captions[i], ": submitted by ",
                     name_ranks(origin_, ranks_that(has_it)), ", missing on ",
                     name_ranks(origin_, missing), "."});
      }
    }
    return out;
  }

  /// Throws for a timeout, and logs a stall. One report covers the calls that were made at about
  /// the same time as the oldest, so they are not reported again.
  [[gnu::cold]] void deliver(std::uint32_t alarm, const std::string& report) {
    if (alarm == round_flag::timed_out) {
      raise<timeout_error>({"timeout: ", report});
    }
    const clock::time_point now = coarse_now();
    for_each_waiting([&](operation& op) {
      op.stall_reported = op.stall_reported || age_of(op, now) >= warning_ / 2;
      return op.stall_reported;
    });
    log_(log_level::warning, concat({"stall: ", report, subgroup_note(origin_)}));
    if (timeline_.is_on()) {
      timeline_.record_report("stall", report);
    }
  }

  transport& peers_;
  const group_origin& origin_;
  transfer_context& context_;
  const negotiator& calls_;
  const admission& admitted_;
  seconds warning_;
  seconds timeout_;
  const logger& log_;
  timeline_recorder& timeline_;

  const operation* expired_ = nullptr;  // It is valid just after find_alarm() has found a timeout.
  clock::time_point progress_at_{};
  clock::time_point next_look_{};
  clock::time_point probing_since_{};  // When the backend was first asked for the absent ranks.
  int probes_ = 0;                     // How often it has been asked since.
  std::string rejection_notes_;        // The sentences that end each report.
};

}  // namespace hvcore::detail
