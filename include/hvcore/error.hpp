#pragma once

#include <cstdint>
#include <exception>
#include <stdexcept>
#include <string>

#include <hvcore/support/text.hpp>

namespace hvcore {

/// The base of everything hvcore throws. Default visibility lets one shared library catch what
/// another throws, even when both hide their symbols.
class __attribute__((visibility("default"))) error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// This rank passed a bad argument or setting. A communicator stays usable.
class __attribute__((visibility("default"))) usage_error : public error {
 public:
  using error::error;
};

/// Ranks disagree about a call. Thrown on every rank that made it; outputs are untouched and the
/// communicator stays usable.
class __attribute__((visibility("default"))) mismatch_error : public error {
 public:
  using error::error;
};

/// A wait outlasted its limit. Ends the communicator on every rank.
class __attribute__((visibility("default"))) timeout_error : public error {
 public:
  using error::error;
};

/// Another rank died, failed or left while it was needed. Ends the communicator.
class __attribute__((visibility("default"))) peer_error : public error {
 public:
  peer_error(int rank, const std::string& what) : error(what), rank_(rank) {}

  /// The rank that was lost.
  [[nodiscard]] int rank() const noexcept { return rank_; }

 private:
  int rank_;
};

/// The operating system or the library under a backend failed. Ends the communicator.
class __attribute__((visibility("default"))) backend_error : public error {
 public:
  using error::error;
};

/// Some rank could not provide memory or a file for a set-up call. Thrown on every rank; a
/// communicator stays usable.
class __attribute__((visibility("default"))) resource_error : public backend_error {
 public:
  using backend_error::backend_error;
};

/// An error as a value, which can be stored, sent to another rank and thrown many times.
struct failure {
  enum class category : std::uint8_t { usage, mismatch, timeout, peer, backend, resource };

  category kind = category::backend;
  int rank = -1;  ///< The lost rank, for `category::peer`.
  std::string what{};

  /// Describes the exception being handled.
  [[gnu::cold]] static failure current() {
    failure caught;
    const char* message = "an exception that is not a std::exception";
    const auto note = [&](category found, const std::exception& thrown) {
      caught.kind = found;
      message = thrown.what();  // The caller's handler keeps the exception alive.
    };
    try {
      throw;
    } catch (const usage_error& thrown) {
      note(category::usage, thrown);
    } catch (const mismatch_error& thrown) {
      note(category::mismatch, thrown);
    } catch (const timeout_error& thrown) {
      note(category::timeout, thrown);
    } catch (const peer_error& thrown) {
      note(category::peer, thrown);
      caught.rank = thrown.rank();
    } catch (const resource_error& thrown) {
      note(category::resource, thrown);
    } catch (const std::exception& thrown) {
      note(category::backend, thrown);
    } catch (...) {
      caught.kind = category::backend;
    }
    caught.what = message;
    return caught;
  }

  [[gnu::cold]] static failure of(const std::exception_ptr& thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (...) {
      return current();
    }
  }

  [[noreturn, gnu::cold]] void raise() const {
    switch (kind) {
      case category::usage:
        throw usage_error(what);
      case category::mismatch:
        throw mismatch_error(what);
      case category::timeout:
        throw timeout_error(what);
      case category::peer:
        throw peer_error(rank, what);
      case category::resource:
        throw resource_error(what);
      case category::backend:
        break;
    }
    throw backend_error(what);
  }
};

namespace detail {

/// Throws an `Error` whose message is `pieces`, joined.
template <class Error>
[[noreturn, gnu::cold, gnu::noinline]] void raise(text_pieces pieces) {
  throw Error(concat(pieces).str());
}

[[gnu::cold, gnu::noinline]] inline failure make_failure(failure::category kind, int rank,
                                                         text_pieces pieces) {
  return {kind, rank, concat(pieces).str()};
}

[[noreturn, gnu::cold, gnu::noinline]] inline void raise_peer_error(int rank, text_pieces pieces) {
  throw peer_error(rank, concat(pieces).str());
}

/// What a rank is told when it needs `rank`, which ended its communicator in good order.
inline failure rank_left(int rank) {
  return make_failure(failure::category::peer, rank,
                      {"rank ", rank, " left the communicator while it was still needed"});
}

/// What the others are told of the exception being handled, which ends the communicator of `rank`.
/// A timeout or a lost rank is the same story everywhere; anything else is that rank's doing.
[[gnu::cold]] inline failure notice_of_failure(int rank) {
  failure cause = failure::current();
  if (cause.kind == failure::category::timeout || cause.kind == failure::category::peer) {
    return cause;
  }
  return make_failure(failure::category::peer, rank, {"rank ", rank, " failed: ", cause.what});
}

[[noreturn, gnu::cold]] inline void raise_lost_in_recovery(int rank) {
  raise_peer_error(rank, {"rank ", rank, " was lost while the survivors were connecting"});
}

[[noreturn, gnu::cold]] inline void raise_left_out(int rank) {
  raise<timeout_error>({"rank ", rank,
                        " was too late, and the other ranks have gone on without it. ",
                        "Their limit is config::start_timeout (HVCORE_START_TIMEOUT)."});
}

}  // namespace detail
}  // namespace hvcore
