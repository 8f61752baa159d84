// The extension module hvcore._core. It binds the enums, the settings, the statistics, and the
// communicator. python/hvcore/_core.pyi declares its types for Python.

#include <nanobind/nanobind.h>
#include <nanobind/stl/chrono.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <exception>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include <hvcore/detail/settings/setting.hpp>

#include "commit_files.hpp"
#include "communicator.hpp"
#include "membership.hpp"

namespace hvcore::python {
namespace {

/// Raises the exception class named `type`, from hvcore._errors, in Python.
template <class... Details>
void set_error(const char* type, const error& thrown, Details... details) {
  // The message need not be valid UTF-8. A call's name may hold any bytes, and a long name may be
  // cut in the middle of a character.
  const std::string_view what = thrown.what();
  const nb::object text = nb::bytes(what.data(), what.size()).attr("decode")("utf-8", "replace");
  const nb::object raised = nb::module_::import_("hvcore._errors").attr(type)(text, details...);
  PyErr_SetObject(raised.type().ptr(), raised.ptr());
}

void translate(const std::exception_ptr& current, void* /*payload*/) {
  try {
    std::rethrow_exception(current);
  } catch (const usage_error& thrown) {
    set_error("UsageError", thrown);
  } catch (const mismatch_error& thrown) {
    set_error("MismatchError", thrown);
  } catch (const timeout_error& thrown) {
    set_error("CollectiveTimeoutError", thrown);
  } catch (const peer_error& thrown) {
    set_error("PeerError", thrown, thrown.rank());
  } catch (const resource_error& thrown) {
    set_error("ResourceError", thrown);
  } catch (const left_job& thrown) {
    set_error("LeftJob", thrown);
  } catch (const error& thrown) {
    set_error("BackendError", thrown);
  }
}

// Each python_name() returns an enumerator's name in Python, and null for any other value.

const char* python_name(reduce_op value) {
  switch (value) {
    case reduce_op::sum:
      return "SUM";
    case reduce_op::average:
      return "AVERAGE";
    case reduce_op::min:
      return "MIN";
    case reduce_op::max:
      return "MAX";
    case reduce_op::product:
      return "PRODUCT";
    case reduce_op::adasum:
      return "ADASUM";
    case reduce_op::bit_and:
      return "BIT_AND";
    case reduce_op::bit_or:
      return "BIT_OR";
    case reduce_op::bit_xor:
      return "BIT_XOR";
  }
  return nullptr;
}

const char* python_name(compression value) {
  switch (value) {
    case compression::none:
      return "NONE";
    case compression::float16:
      return "FLOAT16";
    case compression::bfloat16:
      return "BFLOAT16";
    case compression::int8:
      return "INT8";
  }
  return nullptr;
}

const char* python_name(backend_kind value) {
  switch (value) {
    case backend_kind::shm:
      return "SHM";
    case backend_kind::mpi:
      return "MPI";
    case backend_kind::gloo:
      return "GLOO";
    case backend_kind::shm_and_mpi:
      return "SHM_AND_MPI";
    case backend_kind::shm_and_gloo:
      return "SHM_AND_GLOO";
    case backend_kind::ucx:
      return "UCX";
    case backend_kind::shm_and_ucx:
      return "SHM_AND_UCX";
    case backend_kind::oneccl:
      break;  // The package is never built with oneCCL.
  }
  return nullptr;
}

/// Binds every enumerator. It finds them by offering each value of the underlying type to
/// python_name(), whose switch the compiler checks for completeness.
template <class Enum>
void bind_enum(nb::module_& module, const char* name) {
  static_assert(std::is_same_v<std::underlying_type_t<Enum>, std::uint8_t>);
  nb::enum_<Enum> bound(module, name);
  for (int number = 0; number <= UINT8_MAX; ++number) {
    const auto value = static_cast<Enum>(number);
    if (python_name(value) != nullptr) {
      bound.value(python_name(value), value);
    }
  }
}

/// Python has no type for a log level, and sets that only through its variable.
void bind_config(nb::module_& module) {
  nb::class_<config> bound(module, "Config");
  bound.def(nb::init<>());
  detail::for_each_setting([&]<class Format>(const detail::setting& row, const Format& format) {
    if constexpr (std::is_same_v<Format, detail::time_format>) {
      // nanobind converts a timedelta and a float, but not an int.
      const auto set = [field = format.field](config& settings,
                                              std::variant<seconds, double> time) {
        settings.*field = std::visit([](auto given) { return seconds(given); }, time);
      };
      bound.def_prop_rw(
          row.name, [field = format.field](const config& settings) { return settings.*field; },
          set);
    } else if constexpr (!std::is_same_v<Format, detail::level_format>) {
      bound.def_rw(row.name, format.field);
    }
  });
}

void bind_statistics(nb::module_& module) {
  nb::class_<statistics>(module, "Statistics")
      .def_ro("calls", &statistics::calls)
      .def_ro("tensors", &statistics::tensors)
      .def_ro("bytes", &statistics::bytes)
      .def_ro("batches", &statistics::batches)
      .def_ro("fused_tensors", &statistics::fused_tensors)
      .def_ro("mapped_tensors", &statistics::mapped_tensors)
      .def_ro("rounds", &statistics::rounds)
      .def_ro("control_bytes", &statistics::control_bytes)
      .def_ro("cache_hits", &statistics::cache_hits)
      .def_ro("cache_misses", &statistics::cache_misses)
      .def_ro("waited_for", &statistics::waited_for)
      .def_ro("messages_sent", &statistics::messages_sent)
      .def_ro("message_bytes_sent", &statistics::message_bytes_sent)
      .def_ro("messages_received", &statistics::messages_received)
      .def_ro("message_bytes_received", &statistics::message_bytes_received);
}

/// Returns an uninitialized tensor in host memory, with the element type and extents of `model`.
nb::object empty_like(nb::handle model) {
  const any_view view = borrowed_tensors().input(model);
  return exported(any_tensor(view.element(), view.extents()));
}

/// Views a host tensor that exported() has made as unsigned integers. Returns that view, and the
/// DLPack code of the tensor's own type.
nb::tuple as_unsigned(nb::handle owner) {
  const auto tensor = nb::cast<nb::ndarray<nb::c_contig, nb::device::cpu>>(owner, false);
  const std::vector<std::size_t> extents(tensor.shape_ptr(), tensor.shape_ptr() + tensor.ndim());
  const nb::dlpack::dtype bits{detail::dlpack::uint_code, tensor.dtype().bits, 1};
  return nb::make_tuple(nb::ndarray<nb::array_api>(tensor.data(), extents.size(), extents.data(),
                                                   owner, nullptr, bits),
                        tensor.dtype().code);
}

void bind(nb::module_& module) {
  // Frameworks keep some tensors alive after the interpreter has ended, which is not a leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  bind_enum<reduce_op>(module, "ReduceOp");
  bind_enum<compression>(module, "Compression");
  bind_enum<backend_kind>(module, "Backend");
  bind_config(module);
  bind_statistics(module);
  bind_pending_call(module);
  bind_submitter(module);
  bind_group(module);
  bind_communicator(module);
  bind_membership(module);
  bind_commit_files(module);
  module.def("empty_like", empty_like);
  module.def("as_unsigned", as_unsigned);
  module.attr("ANY_RANK") = any_rank;
  module.attr("backends") = built_backends();
  module.attr("version") = nb::str("{}.{}.{}").format(version_major, version_minor, version_patch);
}

}  // namespace
}  // namespace hvcore::python

NB_MODULE(_core, module) {  // NOLINT
  hvcore::python::bind(module);
}
