// Erases the type of the function that spawn() runs, so that the launcher is compiled only once.
#pragma once

#include <concepts>
#include <type_traits>

#include <hvcore/backends/shm.hpp>
#include <hvcore/communicator.hpp>
#include <hvcore/detail/support/function_ref.hpp>

namespace hvcore::detail {

/// What each rank runs. It returns an exit status, which is 0 for success.
using rank_body = function_ref<int(communicator<shm_backend>&)>;

/// Returns a callable that refers to `work` and converts to a rank_body.
template <class Work>
auto with_exit_status(Work& work) {
  using result = std::invoke_result_t<Work&, communicator<shm_backend>&>;
  static_assert(std::is_void_v<result> || std::same_as<result, int>,
                "hvcore: a spawned function returns void or an exit status");
  return [&work](communicator<shm_backend>& comm) -> int {
    if constexpr (std::same_as<result, int>) {
      return work(comm);
    } else {
      work(comm);
      return 0;
    }
  };
}

}  // namespace hvcore::detail
