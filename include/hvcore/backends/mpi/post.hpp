// Point-to-point messages on the control communicator, and what they tell of the other ranks.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include <hvcore/backends/mpi/loose_ends.hpp>
#include <hvcore/backends/mpi/parcel.hpp>
#include <hvcore/backends/mpi/runtime.hpp>
#include <hvcore/support/bytes.hpp>

namespace hvcore::detail::mpi {

/// Carries control messages between partners, and the rare notices that go to every rank.
///
/// All ranks count the same steps, one for each exchange or transfer. A notice names the step at
/// which its sender stood, so that it does not fail a step that the sender saw through.
class post {
 public:
  explicit post(comm_handle comm)
      : comm_(std::move(comm)),
        rank_(comm_.rank()),
        seen_at_(static_cast<std::size_t>(comm_.size()), 0) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(seen_at_.size()); }

  void finish_step() { ++step_; }

  void send(parcel& message, int partner) { send(message, partner, control_tag); }

  /// Starts to receive the next control message from `partner`, if it has come.
  bool try_receive(parcel& message, int partner) {
    // Probing for any tag keeps a partner's last message ahead of its goodbye.
    while (std::optional<probe> next = try_receiving(partner, MPI_ANY_TAG)) {
      if (next->status.MPI_TAG == control_tag) {
        message.receive(*next);
        return true;
      }
      read_notice(*next);
    }
    if (std::find(departed_.begin(), departed_.end(), partner) != departed_.end()) {
      check_notices();
      rank_left(partner).raise();
    }
    return false;
  }

  [[nodiscard]] bool has_mail() const {
    int found = 0;
    check(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm_.get(), &found, MPI_STATUS_IGNORE),
          "MPI_Iprobe");
    return found != 0 || !departed_.empty();
  }

  /// Throws if a rank has given up on the current step.
  void check_notices() {
    while (std::optional<probe> next = try_receiving(MPI_ANY_SOURCE, notice_tag)) {
      read_notice(*next);
    }
    if (heard_ && heard_at_ <= step_) {
      heard_->raise();
    }
  }

  /// Call while waiting in a step: if another rank wants to know who is here, says so.
  void answer_roll_call() {
    if (roll_call_at_ == step_) {
      announce_presence();
    }
  }

  /// The ranks that do not answer at the current step. This takes a moment, and a message from
  /// each rank to every other, which only a stall justifies.
  [[gnu::cold]] std::vector<int> call_roll() {
    announce_presence();
    for (int turn = 0; turn < 100; ++turn) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
      check_notices();
    }
    std::vector<int> absent;
    for (int rank = 0; rank < size(); ++rank) {
      if (seen_at_[static_cast<std::size_t>(rank)] != step_) {
        absent.push_back(rank);
      }
    }
    return absent;
  }

  /// The last call. Tells the others of `notice`, if any, and says goodbye to `partners`. Waits for
  /// nobody: MPI_Finalize will, for at most `patience`.
  [[gnu::cold]] void leave(const failure* notice, const std::vector<int>& partners,
                           seconds patience) {
    if (notice != nullptr) {
      // Even a notice that all were sent goes to the partners, or the goodbye might overtake it.
      notify(heard_ ? partners : others(), failure_record(*notice, longest_notice));
    }
    for (const int partner : partners) {
      send(next_parcel(), partner, goodbye_tag);
    }
    loose_ends_.adopt(std::move(comm_), std::move(books_), patience);
  }

  /// Takes a parcel that may be unfinished.
  void adopt(parcel message) { books_.parcels.push_back(std::move(message)); }

 private:
  static constexpr int control_tag = 1;
  static constexpr int notice_tag = 2;
  static constexpr int goodbye_tag = 3;

  /// Short enough to be sent eagerly, without any help from a sender that may be gone.
  static constexpr std::size_t longest_notice = 3000;

  [[nodiscard]] std::optional<probe> try_receiving(int source, int tag) {
    std::optional<probe> next = try_probe(comm_.get(), source, tag);
    books_.received += next ? 1 : 0;
    return next;
  }

  void send(parcel& message, int rank, int tag) {
    ++books_.sent[static_cast<std::size_t>(rank)];
    message.send(rank, tag, comm_.get());
  }

  /// A notice is a step, then a failure or, to say "I am here", nothing.
  [[gnu::cold]] void read_notice(probe& next) {
    parcel& message = next_parcel();
    message.receive(next);
    const int sender = next.status.MPI_SOURCE;
    if (next.status.MPI_TAG == goodbye_tag) {
      departed_.push_back(sender);
    }
    const auto has_arrived = [&] { return message.is_done(); };
    const spin_policy briefly{.budget = std::chrono::milliseconds(100), .yields = true};
    if (next.status.MPI_TAG != notice_tag || !spin_until(briefly, has_arrived)) {
      return;
    }
    record_reader record(text_in(message.bytes()));
    const auto step = record.read_value<std::uint64_t>();
    if (record.empty()) {
      seen_at_[static_cast<std::size_t>(sender)] = step;
      roll_call_at_ = std::max(roll_call_at_, step);
    } else if (!heard_ || step < heard_at_) {
      heard_ = read_failure(record);
      heard_at_ = step;
    }
  }

  [[gnu::cold]] void announce_presence() {
    if (std::exchange(seen_at_[static_cast<std::size_t>(rank_)], step_) != step_) {
      notify(others(), {});
    }
  }

  /// Valid until the next call.
  parcel& next_parcel() {
    std::vector<parcel>& parcels = books_.parcels;
    if (parcels.size() == parcels.capacity()) {
      std::erase_if(parcels, [](parcel& each) { return each.is_done(); });
    }
    return parcels.emplace_back();
  }

  [[nodiscard]] std::vector<int> others() const {
    std::vector<int> ranks(seen_at_.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    std::erase(ranks, rank_);
    return ranks;
  }

  [[gnu::cold]] void notify(const std::vector<int>& ranks, std::string_view body) {
    text record;
    write_value(record, step_);
    const const_bytes bytes = bytes_in(record += body);
    for (const int rank : ranks) {
      parcel& message = next_parcel();
      message.bytes().assign(bytes.begin(), bytes.end());
      send(message, rank, notice_tag);
    }
  }

  loose_ends& loose_ends_ = loose_ends::instance();
  comm_handle comm_;
  int rank_;
  std::uint64_t step_ = 1;
  std::vector<std::uint64_t> seen_at_;  // By rank: the last step at which it said it was there.
  std::uint64_t roll_call_at_ = 0;
  std::optional<failure> heard_;
  std::uint64_t heard_at_ = 0;
  std::vector<int> departed_;
  ledger books_{.sent = std::vector<std::uint64_t>(seen_at_.size())};
};

}  // namespace hvcore::detail::mpi
