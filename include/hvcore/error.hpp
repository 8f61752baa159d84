// The exceptions that hvcore throws.
#pragma once

#include <cstdint>
#include <exception>
#include <stdexcept>
#include <string>

#include <hvcore/detail/support/text.hpp>

namespace hvcore {

/// The base of everything hvcore throws. Default visibility lets one shared library catch what
/// another throws, even when both hide their symbols.
class __attribute__((visibility("default"))) error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// This rank passed a bad argument or setting. The communicator stays usable.
class __attribute__((visibility("default"))) usage_error : public error {
 public:
  using error::error;
};

/// The ranks disagree about a call. It is thrown on every rank that made the call. The outputs are
/// untouched, and the communicator stays usable.
class __attribute__((visibility("default"))) mismatch_error : public error {
 public:
  using error::error;
};

/// A wait lasted longer than its limit. This ends the communicator on every rank.
class __attribute__((visibility("default"))) timeout_error : public error {
 public:
  using error::error;
};

/// Another rank died, failed or left while it was needed. This ends the communicator.
class __attribute__((visibility("default"))) peer_error : public error {
 public:
  peer_error(int rank, const std::string& what) : error(what), rank_(rank) {}

  /// Returns the rank that was lost.
  [[nodiscard]] int rank() const noexcept { return rank_; }

 private:
  int rank_;
};

/// The operating system or the library under a backend failed. This ends the communicator.
class __attribute__((visibility("default"))) backend_error : public error {
 public:
  using error::error;
};

/// Some rank could not provide memory or a file for a set-up call. It is thrown on every rank, and
/// the communicator stays usable.
class __attribute__((visibility("default"))) resource_error : public backend_error {
 public:
  using backend_error::backend_error;
};

/// This process is no longer part of its job, and nothing has failed: it was asked to leave, or it
/// is a newcomer whose job has finished. A program should end with status 0.
class __attribute__((visibility("default"))) left_job : public error {
 public:
  using error::error;
};

/// An error as a value, which can be stored, sent to another rank and thrown many times.
struct failure {
  enum class category : std::uint8_t { usage, mismatch, timeout, peer, backend, resource };

  category kind = category::backend;
  int rank = -1;  ///< The lost rank, for `category::peer`.
  std::string what{};

  /// Describes the exception being handled.
  [[gnu::cold]] static failure current();

  /// Describes a stored exception, which must not be null.
  [[gnu::cold]] static failure of(const std::exception_ptr& thrown);

  /// Throws the exception that this describes.
  [[noreturn, gnu::cold]] void raise() const;
};

namespace detail {

/// A resource_error that this rank has only heard of. Its message names the rank that had it.
class __attribute__((visibility("default"))) relayed_resource_error : public resource_error {
 public:
  using resource_error::resource_error;
};

/// Throws an `Error` whose message is `pieces`, joined.
template <class Error>
[[noreturn, gnu::cold, gnu::noinline]] void raise(text_pieces pieces) {
  throw Error(concat(pieces));
}

[[gnu::cold, gnu::noinline]] inline failure make_failure(failure::category kind, int rank,
                                                         text_pieces pieces) {
  return {kind, rank, concat(pieces)};
}

[[noreturn, gnu::cold, gnu::noinline]] inline void raise_peer_error(int rank, text_pieces pieces) {
  throw peer_error(rank, concat(pieces));
}

/// Returns the error for a rank that needs `rank`, after that one has ended its communicator
/// normally.
inline failure rank_left(int rank) {
  return make_failure(failure::category::peer, rank,
                      {"rank ", rank, " left the communicator while it was still needed"});
}

/// Returns the error for the other ranks, when the exception being handled ends the communicator of
/// `rank`. A timeout or a lost rank is passed on as it is. Any other error becomes a peer_error
/// that names `rank`.
[[gnu::cold]] inline failure failure_for_peers(int rank) {
  failure cause = failure::current();
  if (cause.kind == failure::category::timeout || cause.kind == failure::category::peer) {
    return cause;
  }
  return make_failure(failure::category::peer, rank, {"rank ", rank, " failed: ", cause.what});
}

}  // namespace detail
}  // namespace hvcore

#if !defined(HVCORE_SEPARATE_COMPILATION)
#include <hvcore/detail/impl/error.hpp>
#endif
