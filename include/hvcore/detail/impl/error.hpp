// Defines what <hvcore/error.hpp> declares.
#pragma once

#include <exception>

#include <hvcore/error.hpp>

namespace hvcore {

HVCORE_INLINE failure failure::current() {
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

HVCORE_INLINE failure failure::of(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (...) {
    return current();
  }
}

HVCORE_INLINE void failure::raise() const {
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

}  // namespace hvcore
