// A non-owning reference to a callable.
#pragma once

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore::detail {

template <class Signature>
class function_ref;

/// Refers to something callable, as C++26's std::function_ref does. Code that takes one is compiled
/// once, not once for each lambda.
template <class Result, class... Arguments>
class function_ref<Result(Arguments...)> {
 public:
  template <class Callable>
  function_ref(const Callable& callable)  // NOLINT(*-explicit-*)
      : callable_(&callable), call_(&invoke<Callable>) {}

  Result operator()(Arguments... arguments) const {
    return call_(callable_, static_cast<Arguments>(arguments)...);
  }

 private:
  template <class Callable>
  static Result invoke(const void* target, Arguments... arguments) {
    return (*static_cast<const Callable*>(target))(static_cast<Arguments>(arguments)...);
  }

  const void* callable_;
  Result (*call_)(const void*, Arguments...);
};

}  // namespace hvcore::detail
