// hvcore._core: the vocabulary, and communicators for host memory.

#include <nanobind/nanobind.h>
#include <nanobind/stl/chrono.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <exception>

#include "communicator.hpp"

namespace hvcore::python {
namespace {

template <class... Details>
void set_error(const char* type, const error& thrown, Details... details) {
  // Names are any bytes, and long ones are cut short anywhere.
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
  } catch (const error& thrown) {
    set_error("BackendError", thrown);
  }
}

template <class Enum>
void bind_enum(nb::module_& module, const char* name, std::initializer_list<const char*> values) {
  nb::enum_<Enum> bound(module, name);
  for (int number = 0; const char* value : values) {
    bound.value(value, static_cast<Enum>(number++));
  }
}

void bind_config(nb::module_& module) {
  nb::class_<config>(module, "Config")
      .def(nb::init<>())
      .def_rw("fusion_threshold", &config::fusion_threshold)
      .def_rw("chunk_size", &config::chunk_size)
      .def_rw("autotune", &config::autotune)
      .def_rw("cache_capacity", &config::cache_capacity)
      .def_rw("max_pending", &config::max_pending)
      .def_rw("stall_warning", &config::stall_warning)
      .def_rw("timeout", &config::timeout)
      .def_rw("start_timeout", &config::start_timeout)
      .def_rw("background_thread", &config::background_thread)
      .def_rw("background_delay", &config::background_delay)
      .def_rw("average_over_joined", &config::average_over_joined)
      .def_rw("timeline", &config::timeline);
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
      .def_ro("waited_for", &statistics::waited_for);
}

nb::object empty_like(nb::handle model) {
  const any_view view = borrowed_tensors().input(model);
  return exported(any_tensor(view.element(), view.extents()), 0);
}

void bind(nb::module_& module) {
  nb::set_leak_warnings(false);  // Frameworks keep tensors past the interpreter's end.
  nb::register_exception_translator(translate);
  bind_enum<reduce_op>(module, "ReduceOp", {"SUM", "AVERAGE", "MIN", "MAX", "PRODUCT", "ADASUM"});
  bind_enum<compression>(module, "Compression", {"NONE", "FLOAT16", "BFLOAT16"});
  bind_enum<backend_kind>(module, "Backend", {"SHM", "MPI", "GLOO", "SHM_AND_MPI", "SHM_AND_GLOO"});
  bind_config(module);
  bind_statistics(module);
  nb::class_<pending_call>(module, "Call")
      .def("wait", &pending_call::wait)
      .def("test", &pending_call::test)
      .def("is_finished", [](pending_call& call) { return call.wait_for(seconds::zero()); });
  bind_communicator<any_backend>(module, [](any_backend chosen, auto) { return chosen; });
  module.def("empty_like", empty_like);
  module.attr("backends") = std::vector(any_backend::built.begin(), any_backend::built.end());
  module.attr("version") = nb::str("{}.{}.{}").format(version_major, version_minor, version_patch);
}

}  // namespace
}  // namespace hvcore::python

NB_MODULE(_core, module) {  // NOLINT
  hvcore::python::bind(module);
}
