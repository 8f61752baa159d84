// Forms groups for the network backends: by a rendezvous, or by splitting a group that exists.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/detail/backends/network/routing_data_plane.hpp>
#include <hvcore/detail/backends/network/session.hpp>
#include <hvcore/detail/bootstrap/cpu_placement.hpp>
#include <hvcore/detail/bootstrap/host_discovery.hpp>
#include <hvcore/detail/bootstrap/network_group_setup.hpp>
#include <hvcore/detail/bootstrap/peer_checks.hpp>
#include <hvcore/detail/bootstrap/tcp_rendezvous.hpp>

namespace hvcore::detail::network {

/// Runs the TCP rendezvous of `group`, and returns its out-of-band connections. `check_caller` runs
/// during every wait, and should throw to abandon it.
inline std::shared_ptr<control::oob_connections> meet(const network_group& group,
                                                      const bootstrap::root_location& root,
                                                      const watchdog& watch,
                                                      function_ref<void()> check_caller) {
  std::shared_ptr<control::oob_connections> oob;
  bootstrap::tcp_rendezvous(group, root, watch, check_caller)
      .run([&](const bootstrap::address_table& table, bootstrap::bootstrap_listener& listener,
               function_ref<void()> check_health) {
        oob = std::make_shared<control::oob_connections>(table, listener, watch, check_health);
      });
  return oob;
}

/// Connects the ranks of `ended` and the newcomers of `plan`. It is a new rendezvous, because the
/// old ranks may know each other only by loopback addresses. `interface` is that of network_group.
inline std::shared_ptr<control::oob_connections> meet_newcomers(session& ended,
                                                                const admission_plan& plan,
                                                                const std::string& interface,
                                                                const watchdog& watch) {
  const control::oob_connections& old = *ended.oob;
  const bool has_peers = old.size() > 1;
  const bool keeps_address = has_peers && !old.address().is_loopback();
  const network_group group{.rank = plan.rank,
                            .size = plan.size,
                            .job = plan.job,
                            .interface = keeps_address ? old.address().host() : interface};
  const std::string known_root = has_peers ? old.root_address().host() : "127.0.0.1";
  const bootstrap::root_location root{
      .hosts = {plan.root_host.empty() ? known_root : plan.root_host},
      .ports = bootstrap::ports_for_job(plan.job),
      .may_span_hosts = plan.may_span_hosts};
  return ended.consensus.form_group([&](function_ref<void()> check_members) {
    return meet(group, root, watch, [&] {
      check_members();
      plan.check_health();
    });
  });
}

/// Implements connect_context::alltoall on the out-of-band connections.
inline std::vector<std::string> alltoall_texts(session& group, std::vector<std::string> texts) {
  control::oob_connections& oob = *group.oob;
  constexpr control::oob_tag tag = control::oob_tag::gathered;
  for (const int rank : oob.other_ranks()) {
    oob.send(rank, tag, texts[static_cast<std::size_t>(rank)]);
  }
  const auto absent = [&] {
    return oob.ranks_where([&](int rank) { return oob.peek(rank, tag) == nullptr; });
  };
  const auto rest = [&](seconds /*waited*/) {
    // The check reads the connections, so it may bring the messages that are still missing.
    group.check_present(absent());
    if (!absent().empty()) {
      oob.sleep(group.watch->longest_sleep());
    }
  };
  group.watch->wait_slowly([&] { return absent().empty(); }, rest, absent);
  for (const int rank : oob.other_ranks()) {
    texts[static_cast<std::size_t>(rank)] = oob.take(rank, tag).value_or("");
  }
  group.channel.finish_operation();
  return texts;
}

/// Returns the `own` of every rank, in rank order.
template <class T>
std::vector<T> allgather_value(session& group, const T& own) {
  const auto ranks = static_cast<std::size_t>(group.channel.size());
  std::vector<T> all;
  for (const std::string& each :
       alltoall_texts(group, {ranks, std::string(text_in(bytes_of(own)))})) {
    all.push_back(record_reader(each).read_value<T>());
  }
  return all;
}

/// What each rank tells all others before the data plane connects.
struct greeting {
  std::array<char, 8> library;  ///< data_plane_kind::name, padded with zeros.
  std::uint64_t is_cross_level;
  bootstrap::cpu_placement placement;

  [[nodiscard]] std::string_view library_name() const {
    return {library.begin(), std::ranges::find(library, '\0')};
  }
};

/// Throws mismatch_error unless all ranks use the same backend. Returns whether this rank's machine
/// has more ranks than processors for them.
inline bool greet(session& group, const data_plane_kind& kind, bool is_cross_level) {
  greeting own{{}, is_cross_level ? 1U : 0U, bootstrap::cpu_placement::of_this_thread()};
  kind.name.copy(own.library.data(), own.library.size());
  const std::vector<greeting> all = allgather_value(group, own);
  std::vector<char> levels;
  std::vector<bootstrap::cpu_placement> placements;
  for (const greeting& other : all) {
    if (other.library != all.front().library) {
      raise<mismatch_error>({"ranks disagree about their backend: rank 0 uses ",
                             all.front().library_name(), " but rank ", levels.size(), " uses ",
                             other.library_name(), "; check HVCORE_BACKEND"});
    }
    levels.push_back(static_cast<char>(other.is_cross_level));
    placements.push_back(other.placement);
  }
  bootstrap::check_same_level(levels);
  return own.placement.is_crowded_by(placements);
}

/// Makes the direct connections and the data plane.
inline void connect_session(session& group, const data_plane_kind& kind) {
  control::oob_connections& oob = *group.oob;
  const auto check_health = [&] { group.check_all_present(); };
  const auto alltoall = [&](const std::vector<std::string>& texts) {
    return alltoall_texts(group, texts);
  };
  if (kind.largest_direct_transfer != 0 && oob.size() <= direct_connections::largest_full_mesh) {
    group.streams.connect(oob.other_ranks(), *group.watch, check_health);
  }
  group.connect_partners();
  if (oob.size() > 1) {
    group.data = kind.connect({oob, *group.watch, alltoall, check_health});
    if (kind.largest_direct_transfer != 0) {
      group.data = std::make_unique<routing_data_plane>(group.streams, std::move(group.data),
                                                        kind.largest_direct_transfer);
    }
  }
}

/// Chooses what carries the packets of send() and recv().
inline void connect_packets(session& group) {
  group.packets = group.data ? group.data->packets() : nullptr;
  if (group.packets != nullptr) {
    return;
  }
  const control::oob_connections& oob = *group.oob;
  bootstrap::bootstrap_listener listener;
  std::vector<ip_address> addresses(1);
  if (oob.size() > 1) {
    listener = bootstrap::bootstrap_listener(oob.address());
    addresses = allgather_value(group, listener.address());
  }
  group.own_packets = std::make_unique<tcp_packets>(oob.rank(), oob.token(), std::move(listener),
                                                    std::move(addresses));
  group.packets = group.own_packets.get();
}

/// Connects the session, and returns its `place` and `crowded`. If that fails, the other ranks are
/// told.
inline backend_properties open_session(session& group, const data_plane_kind& kind,
                                       const backend_context& context) {
  group.watch = &context.watch;
  group.library_name = kind.name;
  const int rank = group.channel.rank();
  try {
    const bool is_crowded = greet(group, kind, context.is_cross_level);
    connect_session(group, kind);
    connect_packets(group);
    const auto allgather = [&](int own) { return allgather_value(group, own); };
    return {.place = find_hosts(rank, group.oob->token(), allgather).place(),
            .crowded = is_crowded};
  } catch (...) {
    const failure cause = failure_for_peers(rank);
    group.leave(&cause);
    throw;
  }
}

/// Returns the most file descriptors that a session of several `ranks` needs.
inline std::size_t descriptors_for(const data_plane_kind& kind, std::size_t ranks) {
  // A session has a few listeners and pollers, and in a hierarchy a rendezvous on the host.
  constexpr std::size_t fixed = 8;
  // A delegate has one set of exchange partners before delegate_exchanges(), and another after.
  const std::size_t direct = ranks <= direct_connections::largest_full_mesh
                                 ? ranks
                                 : 2 * static_cast<std::size_t>(std::bit_width(ranks));
  return fixed + ranks + direct + kind.descriptors + kind.descriptors_per_rank * ranks;
}

/// Returns a session for `members`, or null if that list is empty. Every rank of `parent` must call
/// this; see splitting_backend.
inline std::unique_ptr<session> split_session(session& parent, const data_plane_kind& kind,
                                              std::span<const int> members) {
  // Gloo would abort the process if it ran out of descriptors.
  const bool has_enough =
      bootstrap::has_spare_descriptors(members.empty() ? 0 : descriptors_for(kind, members.size()));
  bootstrap::check_descriptors(allgather_value(parent, char{has_enough}));
  bootstrap::bootstrap_listener listener;
  ip_address address = parent.oob->address();
  if (members.size() > 1) {
    listener = bootstrap::bootstrap_listener(address);
    address = listener.address();
  }
  const std::vector<ip_address> addresses = allgather_value(parent, address);
  ++parent.splits;
  if (members.empty()) {
    return nullptr;
  }
  const std::uint64_t token = hasher(parent.oob->token())
                                  .add(parent.splits)
                                  .add(static_cast<std::uint64_t>(members.front()))
                                  .value();
  bootstrap::address_table table{.rank = index_of(parent.oob->rank(), members), .token = token};
  for (const int rank : members) {
    table.addresses.push_back(addresses[static_cast<std::size_t>(rank)]);
  }
  return std::make_unique<session>(std::make_unique<control::oob_connections>(
      table, listener, *parent.watch, [&] { parent.check_all_present(); }));
}

}  // namespace hvcore::detail::network
