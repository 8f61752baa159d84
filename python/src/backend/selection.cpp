// This is the only file of hvcore._core that is compiled with the HVCORE_WITH_ macros.

#include "selection.hpp"

#include <optional>
#include <vector>

#include <hvcore/backends/any.hpp>
#include <hvcore/detail/backends/any/choice.hpp>
#include <hvcore/detail/bootstrap/launcher_environment.hpp>

namespace hvcore::python {
namespace {

#if defined(HVCORE_SELF_CONTAINED)
constexpr bool is_self_contained = true;
#else
constexpr bool is_self_contained = false;
#endif

#if defined(HVCORE_WITH_MPI)
constexpr bool mpi_speaks_pmi = detail::speaks_pmi<mpi_backend>;
#else
constexpr bool mpi_speaks_pmi = false;
#endif

/// Returns whether a self-contained wheel must expect that the hosts lack the library of `kind`.
/// The wheel has a Gloo of its own, and the launcher of an MPI shows that this MPI is installed.
bool may_be_missing(backend_kind kind) {
  using enum backend_kind;
  if (kind == mpi || kind == shm_and_mpi) {
    const auto own_launcher = mpi_speaks_pmi ? detail::launcher::pmi : detail::launcher::open_mpi;
    return detail::launch_from_environment().by != own_launcher;
  }
  return kind == ucx || kind == shm_and_ucx;
}

}  // namespace

std::vector<backend_kind> built_backends() {
  return {any_backend::built.begin(), any_backend::built.end()};
}

detail::backend_selection select_backend(std::optional<backend_kind> wanted) {
  std::vector<backend_kind> offered = built_backends();
  if (is_self_contained && !wanted && !detail::backend_chooser::is_named_by_environment()) {
    std::erase_if(offered, may_be_missing);
  }
  return detail::select_backend(offered, mpi_speaks_pmi, wanted);
}

detail::backend_selection select_backend_for_group(std::optional<backend_kind> wanted,
                                                   bool is_one_host) {
  if (wanted) {
    return select_backend(wanted);
  }
  std::vector<backend_kind> offered = built_backends();
  if (is_self_contained && !detail::backend_chooser::is_named_by_environment()) {
    std::erase(offered, backend_kind::shm_and_ucx);
  }
  return {detail::backend_chooser(offered).for_group(is_one_host), true};
}

}  // namespace hvcore::python
