// Replaces a communicator by one with more or fewer ranks.
//
// An admission is a recovery whose first attempt to connect includes the newcomers, and sends them
// the state. Only the old ranks vote on that attempt. If it fails, they connect again without the
// newcomers, so a newcomer that dies or stalls costs time and nothing else.
//
// The old ranks may disagree about that vote, and some may still be in the old group. A newcomer
// must not give the others a second quorum. So it votes in a recovery of the new group only after
// it has passed engine_api::admit_replacements(), which shows that all old ranks are in that group.
// Until then it answers a failure by retiring. tests/recovery/consensus.pml models this.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/communicator.hpp>
#include <hvcore/detail/os/process.hpp>
#include <hvcore/detail/recovery/regroup.hpp>
#include <hvcore/detail/training/membership_core.hpp>

namespace hvcore::detail {

/// Returns null if the communicator can neither admit ranks nor let them leave.
template <class Backend>
resizable_group* resizable_group_of([[maybe_unused]] const communicator<Backend>& comm) {
  if constexpr (resizable_backend<Backend>) {
    return comm.can_shrink() ? resizer<Backend>::backend_of(comm).resizable() : nullptr;
  } else {
    return nullptr;
  }
}

/// `Backend` must be a resizable_backend. The public functions are those of `membership`.
template <class Backend>
class resizer {
  using group = communicator<Backend>;

 public:
  resizer(group& comm, membership_core& core) : comm_(comm), core_(core) {}

  static Backend& backend_of(const group& comm) { return comm.transport().wrapped(); }

  void enter(const std::function<void(std::string)>& load, const std::function<void()>& poll) {
    // Each attempt holds up the job, so a newcomer that cannot connect must not go on trying.
    constexpr int most_failures = 3;
    for (int failures = 0;;) {
      const invitation offer = core_.await_invitation(failures, poll);
      try {
        return accept(offer, load);
      } catch (const mismatch_error&) {
        core_.end_admission();
        core_.raise_refusal(failure::current());
      } catch (const error& problem) {
        core_.end_admission();
        if (++failures == most_failures) {
          raise<backend_error>({"this newcomer gives up after ", failures,
                                " failed admissions. The last error was: ", problem.what()});
        }
      } catch (...) {
        core_.end_admission();
        throw;
      }
    }
  }

  void resize(const std::function<std::string_view()>& state, const shrink_options& options) {
    if (const std::vector<int> leavers = find_leavers(); !leavers.empty()) {
      return let_leave(leavers, options);
    }
    std::string_view bytes;
    const std::string record = comm_.rank() == 0 ? make_offer(state, bytes).record() : "";
    invitation offer =
        invitation::read(comm_.broadcast_bytes(record, {.name = "hvcore.resize.offer"}));
    if (offer.size() > comm_.size()) {
      offer.rank = comm_.rank();
      replace_by([&] { return admit(offer, bytes, options); });
    }
  }

 private:
  /// The state travels in pieces. The old ranks then need no second copy of it, and the time limit
  /// of a step does not depend on the size of the state.
  static constexpr std::size_t piece_size = std::size_t{8} << 20;

  /// Ends a communicator without failing the last collective on a rank that is still in it.
  static void end(group& comm) {
    comm.shutdown();
    engine_api::end_for_recovery(comm.engine());
  }

  static void retire(group& comm) {
    end(comm);
    backend_of(comm).resizable()->retire();
  }

  /// The caller of resize() recovers from a lost rank or a timeout. It must not do so if this was
  /// a recovery already, and has failed.
  template <class Regroup>
  void replace_by(const Regroup& regroup) try {
    comm_ = regroup();
  } catch (const timeout_error& problem) {
    raise<backend_error>({problem.what()});
  }

  void log(log_level level, text_pieces words) const {
    if (comm_.rank() == 0) {
      logger(comm_.settings().log_level, comm_.settings().log)(level, concat(words));
    }
  }

  // ---- Departure ----

  /// If all ranks want to leave, rank 0 stays, because the state would otherwise be lost.
  std::vector<int> find_leavers() {
    const std::vector<std::string> wishes = comm_.allgather_bytes(
        std::string(core_.wants_to_leave() ? "y" : ""), {.name = "hvcore.resize.leavers"});
    std::vector<int> leavers;
    for (int rank = 0; rank < comm_.size(); ++rank) {
      if (!wishes[static_cast<std::size_t>(rank)].empty()) {
        leavers.push_back(rank);
      }
    }
    if (leavers.size() == wishes.size()) {
      leavers.erase(leavers.begin());
    }
    return leavers;
  }

  void let_leave(const std::vector<int>& leavers, const shrink_options& options) {
    if (std::ranges::binary_search(leavers, comm_.rank())) {
      retire(comm_);
      core_.leave();
    }
    end(comm_);
    replace_by([&] { return comm_.regroup(options); });
    log(log_level::info, {rank_list(leavers), " left; going on with ", comm_.size(), " ranks"});
  }

  // ---- Admission, on the old ranks ----

  /// Chooses the newcomers. If there are any, it sets `bytes` to the state.
  invitation make_offer(const std::function<std::string_view()>& state, std::string_view& bytes) {
    int newcomers = 0;
    if (core_.look_for_newcomers()) {
      bytes = state();  // This may take long, so the newcomers are chosen only afterwards.
      // The job at most doubles, so that the old ranks are a quorum without any of the newcomers.
      newcomers = core_.choose_newcomers(comm_.size());
    }
    invitation offer{.token = random_token(), .state_size = bytes.size()};
    for (int rank = 0; rank < comm_.size(); ++rank) {
      offer.root_ranks.push_back(comm_.group().origin.root_rank(rank));
    }
    for (int count = 0; count < newcomers; ++count) {
      offer.root_ranks.push_back(offer.root_ranks.back() + 1);
    }
    return offer;
  }

  group admit(const invitation& offer, std::string_view state, const shrink_options& options) {
    end(comm_);
    bool is_first = true;
    const auto connect = [&](const std::vector<int>& members) {
      if (std::exchange(is_first, false) && std::ssize(members) == comm_.size()) {
        return connect_to_newcomers(offer, members, state);
      }
      core_.end_admission();
      return comm_.connect_survivors(members);
    };
    group next = regroup_survivors(backend_of(comm_), options, watchdog(comm_.settings()), connect);
    next.confirm_new_ranks();
    core_.end_admission();
    if (next.size() > comm_.size()) {
      log(log_level::info,
          {"admitted ", next.size() - comm_.size(), "; going on with ", next.size(), " ranks"});
    }
    return next;
  }

  group connect_to_newcomers(const invitation& offer, const std::vector<int>& members,
                             std::string_view state) try {
    core_.invite(offer);
    group next = connect(offer, engine_api::origin_of_child(comm_.engine(), members, false));
    std::string scratch(comm_.rank() == 0 ? 0 : std::min(piece_size, offer.state_size), '\0');
    move_state(next, offer, [&](std::size_t offset) {
      // NOLINTNEXTLINE(*-const-cast): a broadcast does not write to the root's tensor.
      return comm_.rank() == 0 ? const_cast<char*>(state.data()) + offset : scratch.data();
    });
    await_loading(next);
    return next;
  } catch (const error& problem) {
    core_.end_admission();
    log(log_level::warning, {"an admission has failed, and the job goes on without its newcomers. ",
                             "HVCORE_ADMISSION_TIMEOUT limits its waits. ", problem.what()});
    throw;
  }

  // ---- Admission, on a newcomer ----

  void accept(const invitation& offer, const std::function<void(std::string)>& load) {
    group next = connect(offer, {.is_replacement = true});
    try {
      std::string state(offer.state_size, '\0');
      move_state(next, offer, [&](std::size_t offset) { return state.data() + offset; });
      load(std::move(state));
      await_loading(next);
      engine_api::admit_replacements(next.engine());
      core_.end_admission();
      comm_ = std::move(next);
    } catch (...) {
      retire(next);
      throw;
    }
  }

  // ---- Admission, on all ranks ----

  group connect(const invitation& offer, group_origin origin) {
    config hurried = comm_.settings();
    // The ranks that have failed wait only for a multiple of start_timeout for the others' votes.
    if (const seconds limit = core_.admission_timeout();
        limit != seconds::zero() && !exceeds(limit, hurried.start_timeout)) {
      hurried.start_timeout = limit;
    }
    origin.root_ranks = offer.root_ranks;
    origin.start_timeout = hurried.start_timeout;
    backend_of(comm_).resizable()->plan_admission(core_.plan_for(offer));
    return group(backend_of(comm_).regroup(watchdog(hurried)), comm_.settings(), std::move(origin));
  }

  void run_step(group& next, function_ref<void()> step) {
    core_.run_admission_step(step, [&] { next.shutdown("the admission has taken too long"); });
  }

  /// Broadcasts the state of rank 0. `place_of(offset)` returns where this rank keeps the piece
  /// that starts at `offset`.
  void move_state(group& next, const invitation& offer, function_ref<char*(std::size_t)> place_of) {
    for (std::size_t offset = 0; offset < offer.state_size; offset += piece_size) {
      const tensor_view<char> piece(place_of(offset),
                                    {std::min(piece_size, offer.state_size - offset)});
      run_step(next, [&] { next.broadcast(piece); });
    }
  }

  /// Returns when all newcomers have loaded the state. It comes before the vote, so that a newcomer
  /// which fails to load it is no loss.
  void await_loading(group& next) {
    run_step(next, [&] { next.barrier(); });
  }

  group& comm_;
  membership_core& core_;
};

}  // namespace hvcore::detail
