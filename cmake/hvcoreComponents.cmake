# The optional components. The installed package and a source build both use this file, so they
# offer the same targets, and an installed package does not depend on what its builder had.

# Defines hvcore::<component>. Sets <problem> to nothing, or to what the user must do.
function(hvcore_provide_component component problem)
  set(${problem} "" PARENT_SCOPE)
  if(TARGET hvcore::${component})
    return()
  endif()

  if(NOT component STREQUAL "mpi")
    set(${problem} "hvcore has no component '${component}'. The components are: mpi." PARENT_SCOPE)
    return()
  endif()

  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI 3.1 QUIET COMPONENTS CXX)
  if(NOT MPI_CXX_FOUND)
    string(CONCAT advice
      "hvcore's component 'mpi' needs MPI 3.1 or later, and none was found. Install one (Debian "
      "and Ubuntu: libopenmpi-dev), or set MPI_HOME to its prefix or MPI_CXX_COMPILER to its "
      "mpicxx.")
    set(${problem} "${advice}" PARENT_SCOPE)
    return()
  endif()

  # A source build's targets must be visible in every directory; a package's belong to the
  # directory that found it, as hvcore::hvcore then does.
  get_target_property(is_imported hvcore::hvcore IMPORTED)
  if(is_imported)
    add_library(hvcore::mpi INTERFACE IMPORTED)
    target_link_libraries(hvcore::mpi INTERFACE hvcore::hvcore MPI::MPI_CXX)
  else()
    add_library(hvcore_mpi INTERFACE)
    add_library(hvcore::mpi ALIAS hvcore_mpi)
    target_link_libraries(hvcore_mpi INTERFACE hvcore::hvcore MPI::MPI_CXX)
  endif()
endfunction()
