// The rendezvous between hosts, by which the ranks of a group learn each other's addresses.
//
// The ranks find rank 0 through a rendezvous_store. The steps:
// 1. hello: each other rank connects and identifies itself, with the job's secret if there is one.
//    Rank 0 then stops listening.
// 2. welcome: rank 0 sends an address of its host that other hosts can reach.
// 3. address: each other rank opens a bootstrap_listener, and sends its address.
// 4. table: rank 0 sends the addresses of all ranks.
// 5. connected: each other rank has connected to all ranks.
// 6. go: rank 0 confirms that all have.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <hvcore/detail/bootstrap/address_table.hpp>
#include <hvcore/detail/bootstrap/bootstrap_listener.hpp>
#include <hvcore/detail/bootstrap/rendezvous_store.hpp>
#include <hvcore/detail/bootstrap/root_search.hpp>
#include <hvcore/detail/bootstrap/star_rendezvous.hpp>
#include <hvcore/detail/bootstrap/tcp_channel.hpp>

namespace hvcore::detail::bootstrap {

/// Brings together the ranks of a network_group. Either all ranks succeed, or all throw the same
/// error.
class tcp_rendezvous {
 public:
  /// Connects this rank to the ranks in the table, and accepts their connections on the listener.
  /// While it waits it must call the third argument, which throws if another rank has failed.
  using connect_function =
      function_ref<void(const address_table&, bootstrap_listener&, function_ref<void()>)>;

  /// `check_health` runs during every wait, and should throw to abandon it. All arguments must
  /// outlive this object.
  tcp_rendezvous(const network_group& group, const root_location& root, const watchdog& watch,
                 function_ref<void()> check_health)
      : group_(group),
        watch_(watch),
        check_health_(check_health),
        store_(group, root),
        star_(group.rank, group.size, watch) {}

  /// Runs the rendezvous, and returns once `connect` has returned on all ranks.
  void run(connect_function connect) {
    try {
      const address_table table = group_.rank == 0 ? distribute_table() : receive_table();
      connect(table, own_listener_, [&] {
        star_.poll();
        check_health_();
      });
      if (group_.rank == 0) {
        wait_for(connected_step);
        star_.send_to_peers(message_tag::go);
      } else {
        star_.send_to_peers(connected_step);
        wait_for(message_tag::go);
      }
    } catch (...) {
      star_.send_failure_to_peers(failure::current());
      throw;
    }
  }

 private:
  // ---- Rank 0 ----

  address_table distribute_table() {
    if (group_.size == 1) {
      return {.token = random_token(), .addresses = {ip_address()}};
    }
    admit_all();
    const ip_address reachable = reachable_address();
    star_.send_to_peers(welcome_step, text_in(bytes_of(reachable)));
    open_own_listener(reachable);
    wait_for(address_step);
    std::string record;
    write_value(record, std::uint64_t{random_token()});
    write_value(record, own_listener_.address());
    for (int rank = 1; rank < group_.size; ++rank) {
      write_value(record, address_from(rank));
    }
    star_.send_to_peers(table_step, record);
    return read_table(record);
  }

  void admit_all() {
    tcp_listener socket;
    const std::uint64_t key = store_.publish(socket);
    root_listener_ = bootstrap_listener(std::move(socket), secret_);
    // A rank may know this host under several names, and then says hello more than once.
    std::set<std::pair<int, std::uint16_t>> senders;
    const auto admit = [&](const tcp_hello& hello, tcp_connection& connection) {
      if (senders.emplace(hello.rank, hello.sender).second) {
        star_.admit({hello.version, hello.rank, hello.size}, tcp_channel(std::move(connection)));
      }
    };
    try {
      wait_for(message_tag::hello, [&] {
        root_listener_.accept(key, admit);
        return star_.poll();
      });
    } catch (const timeout_error& late) {
      raise<timeout_error>({late.what(), explain_absence()});
    }
    if (root_listener_.rejected() != 0) {
      watch_.log(log_level::warning, concat({"turned away ", root_listener_.rejected(),
                                             " connections that were not from ranks of this job"}));
    }
    // The published address and the listener go before any rank can finish, so that the job's next
    // communicator cannot find them by mistake.
    store_.withdraw();
    root_listener_ = {};
  }

  /// Returns sentences that say why ranks may not have come, each with a space before it.
  [[nodiscard]] std::string explain_absence() const {
    std::string text;
    if (const std::string host = store_.unresolved_host(); !host.empty()) {
      append(text, {" The name ", in_quotes(host), " does not resolve."});
    }
    if (root_listener_.rejected() != 0) {
      append(text, {" Rank 0 turned away ", root_listener_.rejected(), " connection(s), which may ",
                    "have been ranks with another HVCORE_JOB or HVCORE_SECRET."});
    }
    return text;
  }

  /// Returns an address at which some rank reached rank 0. Ranks on the same host may have used
  /// loopback, which is useless to the others, so any other address is preferred.
  ip_address reachable_address() {
    ip_address address = star_.channel_to(group_.size - 1).own_address();
    for (int rank = 1; rank < group_.size && address.is_loopback(); ++rank) {
      address = star_.channel_to(rank).own_address();
    }
    return address;
  }

  // ---- The other ranks ----

  address_table receive_table() {
    search_.emplace(store_, secret_, group_.rank, group_.size);
    try {
      wait_for(welcome_step, [&] { return has_found_rank_zero() && star_.poll(); });
    } catch (const timeout_error& late) {
      if (!search_) {
        throw;
      }
      raise<timeout_error>({late.what(), " ", search_->describe()});
    }
    const ip_address used = star_.channel_to(0).own_address();
    open_own_listener(used.is_loopback() ? address_from(0) : used);
    star_.send_to_peers(address_step, text_in(bytes_of(own_listener_.address())));
    wait_for(table_step);
    return read_table(star_.body_from(0));
  }

  /// Advances the search. Until it has succeeded, a connection that ends may only mean that rank 0
  /// has not started yet. From then on, that is an error.
  bool has_found_rank_zero() {
    if (std::optional<root_search::result> found = search_ ? search_->poll() : std::nullopt) {
      search_.reset();
      star_.channel_to(0) = std::move(found->channel);
      star_.handle(0, found->reply);
    }
    return !search_;
  }

  // ---- All ranks ----

  void open_own_listener(const ip_address& by_default) {
    own_listener_ =
        bootstrap_listener(group_.interface.empty() ? by_default.with_port(0)
                                                    : address_of_interface(group_.interface));
  }

  /// Returns the address that `rank` sent in its last step.
  ip_address address_from(int rank) {
    return record_reader(star_.body_from(rank)).read_value<ip_address>();
  }

  [[nodiscard]] address_table read_table(std::string_view record) const {
    record_reader reader(record);
    address_table table{.rank = group_.rank, .token = reader.read_value<std::uint64_t>()};
    for (int rank = 0; rank < group_.size; ++rank) {
      table.addresses.push_back(reader.read_value<ip_address>());
    }
    return table;
  }

  void wait_for(message_tag step) {
    wait_for(step, [&] { return star_.poll(); });
  }

  void wait_for(message_tag step, function_ref<bool()> is_done) {
    star_.wait_for(step, is_done, [&](seconds pause) {
      std::vector<pollfd> sockets;
      if (search_) {
        // A refused connection ends the sleep below at once, which would make this a busy loop.
        std::this_thread::sleep_for(pause);
        search_->list_sockets(sockets);
      }
      root_listener_.list_sockets(sockets);
      star_.sleep(sockets, pause);
      check_health_();
    });
  }

  const network_group& group_;
  const watchdog& watch_;
  function_ref<void()> check_health_;
  job_secret secret_;
  rendezvous_store store_;
  star_rendezvous<tcp_channel> star_;
  bootstrap_listener root_listener_;   // Rank 0 accepts the hellos here.
  bootstrap_listener own_listener_;    // The address table holds the address of this one.
  std::optional<root_search> search_;  // Empty except while this rank looks for rank 0.
};

}  // namespace hvcore::detail::bootstrap
