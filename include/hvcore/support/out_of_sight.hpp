#pragma once

namespace hvcore::detail {

/// Returns `work()`, which the compiler cannot see from the caller.
///
/// GCC takes all code after a call to a cold function for cold too, and compiles it for size. Every
/// public call that always reaches one goes through this, or it would slow a user's training loop.
template <class Work>
auto out_of_sight(Work work) {
  auto* call = +[](Work& hidden) { return hidden(); };
  asm("" : "+r"(call));
  return call(work);
}

}  // namespace hvcore::detail
