// A non-blocking MPI send or receive that owns its buffer.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <hvcore/detail/backends/mpi/runtime.hpp>

namespace hvcore::detail::mpi {

/// A message that MPI_Improbe has matched. It must be received with owned_message::receive().
struct matched_message {
  MPI_Message message;
  MPI_Status status;
};

/// Matches a message from `source` with `tag`, if one has arrived.
inline std::optional<matched_message> try_match(MPI_Comm comm, int source, int tag) {
  matched_message next{};
  int found = 0;
  check(MPI_Improbe(source, tag, comm, &found, &next.message, &next.status), "MPI_Improbe");
  return found != 0 ? std::optional(next) : std::nullopt;
}

/// A message in transit, and its bytes. MPI cannot reliably cancel a message. If this object is
/// destroyed before the message is done, it therefore leaks the bytes, which MPI may still use.
class owned_message {
 public:
  owned_message() = default;
  owned_message(owned_message&& other) noexcept
      : bytes_(std::move(other.bytes_)),
        request_(std::exchange(other.request_, MPI_REQUEST_NULL)) {}

  owned_message& operator=(owned_message other) noexcept {
    std::swap(bytes_, other.bytes_);
    std::swap(request_, other.request_);
    return *this;
  }

  ~owned_message() {
    int done = 0;
    if (request_ != MPI_REQUEST_NULL) {
      MPI_Test(&request_, &done, MPI_STATUS_IGNORE);
    }
    if (request_ != MPI_REQUEST_NULL) {
      MPI_Request_free(&request_);
      static_cast<void>(bytes_.release());  // NOLINT(bugprone-unused-return-value)
    }
  }

  std::vector<std::byte>& bytes() { return *bytes_; }
  bool is_done() { return request_ == MPI_REQUEST_NULL || has_completed(request_); }

  void send(int rank, int tag, MPI_Comm comm) {
    const auto size = static_cast<int>(bytes_->size());
    check(MPI_Isend(bytes_->data(), size, MPI_BYTE, rank, tag, comm, &request_), "MPI_Isend");
  }

  void receive(matched_message& next) {
    int size = 0;
    check(MPI_Get_count(&next.status, MPI_BYTE, &size), "MPI_Get_count");
    bytes_->resize(static_cast<std::size_t>(size));
    check(MPI_Imrecv(bytes_->data(), size, MPI_BYTE, &next.message, &request_), "MPI_Imrecv");
  }

 private:
  std::unique_ptr<std::vector<std::byte>> bytes_ = std::make_unique<std::vector<std::byte>>();
  MPI_Request request_ = MPI_REQUEST_NULL;
};

}  // namespace hvcore::detail::mpi
