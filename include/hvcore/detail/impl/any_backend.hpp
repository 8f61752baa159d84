// Defines what <hvcore/backends/any.hpp> declares. Nothing here may depend on HVCORE_WITH_MPI or
// its like, because files that differ in those macros share these functions.
#pragma once

#include <optional>
#include <span>

#include <hvcore/detail/backends/any/choice.hpp>
#include <hvcore/detail/backends/any/one_of.hpp>

namespace hvcore::detail {

HVCORE_OUT_OF_LINE backend_selection select_backend(std::span<const backend_kind> built,
                                                    bool mpi_speaks_pmi,
                                                    std::optional<backend_kind> wanted) {
  const backend_chooser chooser(built, mpi_speaks_pmi);
  return {.choice = wanted ? chooser.require(*wanted, "the program has chosen")
                           : chooser.from_environment(),
          .is_logged = true};
}

HVCORE_OUT_OF_LINE backend_properties connect_selected(transport& chosen,
                                                       const backend_selection& selection,
                                                       const backend_context& context) {
  const backend_choice& choice = selection.choice;
  const backend_properties properties = chosen.connect(context);
  if (properties.place.rank == 0 && selection.is_logged) {
    context.watch.log(log_level::info, concat({"the backend is ", to_string(choice.kind),
                                               ", because ", choice.reason}));
  }
  return properties;
}

}  // namespace hvcore::detail
