#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include <hvcore/backends/mesh/wire.hpp>
#include <hvcore/backends/mpi/loose_ends.hpp>
#include <hvcore/backends/mpi/parcel.hpp>
#include <hvcore/backends/mpi/runtime.hpp>

namespace hvcore::detail::mpi {

/// A mesh::wire on the control communicator. A letter's kind is its tag.
class wire {
  using letter = mesh::letter;
  using letter_kind = mesh::letter_kind;

 public:
  explicit wire(comm_handle comm) : comm_(std::move(comm)), rank_(comm_.rank()) {
    books_.sent.resize(static_cast<std::size_t>(comm_.size()));
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(books_.sent.size()); }

  void send(int rank, letter_kind kind, const_bytes body) {
    parcel& message = kind == letter_kind::control ? next_control_parcel() : next_loose_parcel();
    message.bytes().assign(body.begin(), body.end());
    ++books_.sent[static_cast<std::size_t>(rank)];
    message.send(rank, static_cast<int>(kind), comm_.get());
  }

  /// A long message moves only while its sender polls.
  bool has_dispatched() {
    while (in_flight_ != 0 && outgoing_[in_flight_ - 1].is_done()) {
      --in_flight_;
    }
    return in_flight_ == 0;
  }

  /// Until it has a control letter whole, it must be asked for the same rank.
  std::optional<letter> receive(int rank) {
    if (!receiving_) {
      // Probing for any tag keeps a partner's last message ahead of its goodbye.
      std::optional<probe> next = match(rank, MPI_ANY_TAG);
      if (!next || next->status.MPI_TAG != static_cast<int>(letter_kind::control)) {
        return next ? receive_short(*next) : std::nullopt;
      }
      incoming_.receive(*next);
    }
    receiving_ = !incoming_.is_done();
    if (receiving_) {
      return std::nullopt;
    }
    return letter{letter_kind::control, rank, incoming_.bytes()};
  }

  std::optional<letter> receive_notice() {
    std::optional<probe> next = match(MPI_ANY_SOURCE, static_cast<int>(letter_kind::notice));
    return next ? receive_short(*next) : std::nullopt;
  }

  [[nodiscard]] bool has_mail() const {
    int found = 0;
    check(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm_.get(), &found, MPI_STATUS_IGNORE),
          "MPI_Iprobe");
    return found != 0;
  }

  /// The last call. Waits for nobody: MPI_Finalize will, for at most `patience`.
  [[gnu::cold]] void close(seconds patience) {
    books_.parcels.push_back(std::move(incoming_));
    std::ranges::move(outgoing_, std::back_inserter(books_.parcels));
    loose_ends_.adopt(std::move(comm_), std::move(books_), patience);
  }

 private:
  [[nodiscard]] std::optional<probe> match(int source, int tag) {
    std::optional<probe> next = try_probe(comm_.get(), source, tag);
    books_.received += next ? 1 : 0;
    return next;
  }

  /// A notice or a goodbye, which is sent eagerly. One that still does not come is dropped.
  [[gnu::cold]] std::optional<letter> receive_short(probe& next) {
    parcel& message = next_loose_parcel();
    message.receive(next);
    const spin_policy briefly{.budget = std::chrono::milliseconds(100), .yields = true};
    if (!spin_until(briefly, [&] { return message.is_done(); })) {
      return std::nullopt;
    }
    return letter{static_cast<letter_kind>(next.status.MPI_TAG), next.status.MPI_SOURCE,
                  message.bytes()};
  }

  parcel& next_control_parcel() {
    if (in_flight_ == outgoing_.size()) {
      outgoing_.emplace_back();
    }
    return outgoing_[in_flight_++];
  }

  /// Valid until the next call.
  parcel& next_loose_parcel() {
    std::vector<parcel>& parcels = books_.parcels;
    if (parcels.size() == parcels.capacity()) {
      std::erase_if(parcels, [](parcel& each) { return each.is_done(); });
    }
    return parcels.emplace_back();
  }

  loose_ends& loose_ends_ = loose_ends::instance();
  comm_handle comm_;
  int rank_;
  ledger books_;
  std::vector<parcel> outgoing_;  // Control letters. The first `in_flight_` may be unfinished.
  std::size_t in_flight_ = 0;
  parcel incoming_;
  bool receiving_ = false;
};

}  // namespace hvcore::detail::mpi
