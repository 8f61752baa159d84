// Binds a communicator for Python. It offers only the asynchronous form of each call, on which
// the package builds the blocking forms.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/hvcore.hpp>

#include "backend/package_backend.hpp"
#include "backend/selection.hpp"
#include "pending_call.hpp"

namespace hvcore::python {

/// Converts Python's arguments and starts the calls. Each call returns a pending_call, which
/// keeps its tensors alive. If an `output` is None, the call works in place or allocates.
template <class Backend>
class native_communicator {
 public:
  using call = std::unique_ptr<pending_call>;

  explicit native_communicator(communicator<Backend> connected) : comm(std::move(connected)) {}

  /// Reduces into `outputs`, or in place if that is None.
  call allreduce(const nb::list& inputs, const std::optional<nb::list>& outputs,
                 std::string_view name, reduce_op op, double prescale, double postscale,
                 compression method, stream_address stream) {
    borrowed_tensors held;
    const allreduce_options options{name, op, prescale, postscale, method, stream_at(stream)};
    const std::vector to = held.each(outputs.value_or(inputs), &borrowed_tensors::output);
    if (!outputs) {
      return start(held, [&] { return comm.grouped_allreduce_async(to, options); });
    }
    const std::vector from = held.each(inputs, &borrowed_tensors::input);
    return start(held, [&] { return comm.grouped_allreduce_async(from, to, options); });
  }

  call reduce(nb::handle tensor, nb::handle output, std::string_view name, reduce_op op,
              double prescale, double postscale, int root, stream_address stream) {
    const reduce_options options{name, op, prescale, postscale, root, stream_at(stream)};
    return start_reduction(
        tensor, output, [&](const auto&... views) { return comm.reduce_async(views..., options); });
  }

  call scan(nb::handle tensor, nb::handle output, std::string_view name, reduce_op op,
            bool is_exclusive, stream_address stream) {
    const scan_options options{name, op, stream_at(stream)};
    return start_reduction(tensor, output, [&](const auto&... views) {
      return is_exclusive ? comm.exclusive_scan_async(views..., options)
                          : comm.scan_async(views..., options);
    });
  }

  /// Reduces into `outputs`, or into new tensors if that is None.
  call reducescatter(const nb::list& inputs, const std::optional<nb::list>& outputs,
                     std::string_view name, reduce_op op, double prescale, double postscale,
                     stream_address stream) {
    borrowed_tensors held;
    const std::vector views = held.each(inputs, &borrowed_tensors::input);
    const reducescatter_options options{name, op, prescale, postscale, stream_at(stream)};
    if (!outputs) {
      return start(held, [&] { return comm.grouped_reducescatter_async(views, options); });
    }
    const std::vector to = held.each(*outputs, &borrowed_tensors::output);
    return start(held, [&] { return comm.grouped_reducescatter_async(views, to, options); });
  }

  call broadcast(nb::handle tensor, std::string_view name, int root, stream_address stream) {
    borrowed_tensors held;
    const any_view view = held.output(tensor);
    const broadcast_options options{name, root, stream_at(stream)};
    return start(held, [&] { return comm.broadcast_async(view, options); });
  }

  call allgather(const nb::list& inputs, std::string_view name, stream_address stream) {
    borrowed_tensors held;
    const std::vector views = held.each(inputs, &borrowed_tensors::input);
    const allgather_options options{name, stream_at(stream)};
    return start(held, [&] { return comm.grouped_allgather_async(views, options); });
  }

  call gather(nb::handle input, nb::handle output, std::string_view name, int root,
              stream_address stream) {
    const gather_options options{name, root, stream_at(stream)};
    return start_movement(
        input, output, [&](const auto&... views) { return comm.gather_async(views..., options); });
  }

  call scatter(nb::handle input, nb::handle output, std::string_view name, int root,
               const std::vector<std::int64_t>& splits, stream_address stream) {
    const scatter_options options{name, root, splits, stream_at(stream)};
    return start_movement(
        input, output, [&](const auto&... views) { return comm.scatter_async(views..., options); });
  }

  call alltoall(nb::handle input, nb::handle output, std::string_view name,
                const std::vector<std::int64_t>& splits, stream_address stream) {
    const alltoall_options options{name, split_list(splits), stream_at(stream)};
    return start_movement(input, output, [&](const auto&... views) {
      return comm.alltoall_async(views..., options);
    });
  }

  call send(nb::handle tensor, int peer, std::string_view name, stream_address stream) {
    borrowed_tensors held;
    const any_view view = held.input(tensor);
    return start(held, [&] { return comm.send_async(view, peer, {name, stream_at(stream)}); });
  }

  call recv(nb::handle tensor, int peer, std::string_view name, stream_address stream) {
    borrowed_tensors held;
    const any_view view = held.output(tensor);
    return start(held, [&] { return comm.recv_async(view, peer, {name, stream_at(stream)}); });
  }

  /// Receives a message of any type and shape into a new tensor in host memory.
  call recv_new(int peer, std::string_view name) {
    return start([&] { return comm.recv_async(peer, message_options{name}); });
  }

  call broadcast_bytes(const nb::bytes& bytes, std::string_view name, int root) {
    std::string own(bytes.c_str(), bytes.size());
    return start([&] { return comm.broadcast_bytes_async(std::move(own), {name, root}); });
  }

  call allgather_bytes(const nb::bytes& bytes, std::string_view name) {
    std::string own(bytes.c_str(), bytes.size());
    return start([&] { return comm.allgather_bytes_async(std::move(own), {name}); });
  }

  call barrier(std::string_view name) {
    return start([&] { return comm.barrier_async({name}); });
  }

  call join() {
    return start([&] { return comm.join_async(); });
  }

  /// Returns an array of bytes that shares ownership of a new fusion buffer's memory.
  nb::object make_fusion_buffer(std::size_t size) {
    using memory = std::shared_ptr<std::byte>;
    auto kept = std::make_unique<memory>(
        without_gil([&] { return comm.template make_fusion_buffer<host_space>(size).memory(); }));
    const nb::capsule owner(kept.get(),
                            [](void* doomed) noexcept { delete static_cast<memory*>(doomed); });
    void* const data = kept.release()->get();
    return nb::cast(nb::ndarray<nb::array_api, std::uint8_t>(data, {size}, owner));
  }

  [[nodiscard]] bool takes_cuda() const { return comm.backend().gpu().takes_cuda(); }
  [[nodiscard]] bool has_connected_gpus() const { return comm.backend().gpu().is_connected(); }

  /// Chooses the GPU, unless that has been done.
  void attach(int gpu) { comm.backend().gpu().attach(gpu); }

  void synchronize() {
    if (takes_cuda()) {
      comm.synchronize();
    }
  }

  /// Returns null, which is None in Python, if `made` is an empty communicator.
  static std::unique_ptr<native_communicator> wrap(communicator<Backend> made) {
    return made ? std::make_unique<native_communicator>(std::move(made)) : nullptr;
  }

  communicator<Backend> comm;

 private:
  template <class Action>
  static auto without_gil(Action action) {
    const released_gil unlocked;
    return action();
  }

  template <class Submit>
  call start(borrowed_tensors& held, Submit submit) {
    if (const std::optional<int> gpu = held.gpu()) {
      attach(*gpu);
    }
    // The GIL stays held, since submitting a call waits neither for a rank nor for the GIL.
    any_request started = submit();
    return std::make_unique<pending_call>(std::move(held), std::move(started));
  }

  template <class Submit>
  call start(Submit submit) {
    borrowed_tensors none;
    return start(none, submit);
  }

  /// Calls `submit(input, output)` with the views, or `submit(input)` if `output` is None.
  template <class Submit>
  call start_movement(nb::handle input, nb::handle output, Submit submit) {
    borrowed_tensors held;
    const any_view from = held.input(input);
    if (output.is_none()) {
      return start(held, [&] { return submit(from); });
    }
    const any_view to = held.output(output);
    return start(held, [&] { return submit(from, to); });
  }

  /// Is like start_movement(), but without an output the call writes to `tensor`.
  template <class Submit>
  call start_reduction(nb::handle tensor, nb::handle output, Submit submit) {
    borrowed_tensors held;
    const any_view to = held.output(output.is_none() ? tensor : output);
    if (output.is_none()) {
      return start(held, [&] { return submit(to); });
    }
    const any_view from = held.input(tensor);
    return start(held, [&] { return submit(from, to); });
  }
};

/// Adds the class Communicator and the function connect() to `module`.
template <class Backend>
void bind_communicator(nb::module_& module) {
  using self = native_communicator<Backend>;
  using namespace nb::literals;
  using unlocked = nb::call_guard<released_gil>;
  const auto connect = [](const config& settings, std::optional<backend_kind> kind, bool cuda,
                          std::optional<int> device, bool attaches_later) {
    const gpu_extension gpu = cuda ? gpu_extension(device, attaches_later) : gpu_extension();
    return self::wrap(communicator<Backend>(Backend(select_backend(kind), gpu), settings));
  };
  const auto place = [](const self& own) {
    const communicator<Backend>& comm = own.comm;
    return nb::make_tuple(comm.rank(), comm.size(), comm.local_rank(), comm.local_size(),
                          comm.cross_rank(), comm.cross_size());
  };
  const auto parent_ranks = [](const self& own) {
    return std::vector(own.comm.parent_ranks().begin(), own.comm.parent_ranks().end());
  };
  const auto shrink = [](self& own, bool needs_majority) {
    return self::wrap(own.comm.shrink({.needs_majority = needs_majority}));
  };

  module.def("connect", connect, "settings"_a, "kind"_a.none(), "cuda"_a, "device"_a.none(),
             "attaches_later"_a, unlocked());
  nb::class_<self>(module, "Communicator")
      .def("place", place)
      .def("parent_ranks", parent_ranks)
      .def("backend", [](const self& own) { return own.comm.backend().choice().kind; })
      .def("stats", [](const self& own) { return own.comm.stats(); })
      .def("can_shrink", [](const self& own) { return own.comm.can_shrink(); })
      .def("takes_cuda", &self::takes_cuda)
      .def("attach", &self::attach)
      .def("has_connected_gpus", &self::has_connected_gpus)
      .def("synchronize", &self::synchronize, unlocked())
      .def("allreduce", &self::allreduce, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def("reduce", &self::reduce, "tensor"_a, "output"_a.none(), "name"_a, "op"_a, "prescale"_a,
           "postscale"_a, "root"_a, "stream"_a)
      .def("scan", &self::scan, "tensor"_a, "output"_a.none(), "name"_a, "op"_a, "is_exclusive"_a,
           "stream"_a)
      .def("reducescatter", &self::reducescatter, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg())
      .def("broadcast", &self::broadcast)
      .def("allgather", &self::allgather)
      .def("gather", &self::gather, "input"_a, "output"_a.none(), "name"_a, "root"_a, "stream"_a)
      .def("scatter", &self::scatter, "input"_a, "output"_a.none(), "name"_a, "root"_a, "splits"_a,
           "stream"_a)
      .def("alltoall", &self::alltoall, "input"_a, "output"_a.none(), "name"_a, "splits"_a,
           "stream"_a)
      .def("send", &self::send)
      .def("recv", &self::recv)
      .def("recv_new", &self::recv_new)
      .def("broadcast_bytes", &self::broadcast_bytes)
      .def("allgather_bytes", &self::allgather_bytes)
      .def("barrier", &self::barrier)
      .def("join", &self::join)
      .def("make_fusion_buffer", &self::make_fusion_buffer)
      .def(
          "split",
          [](self& own, int color, int key) { return self::wrap(own.comm.split(color, key)); },
          unlocked())
      .def(
          "subgroup",
          [](self& own, std::vector<int> ranks) {
            return self::wrap(own.comm.subgroup(std::move(ranks), {.name = "subgroup"}));
          },
          unlocked())
      .def("shrink", shrink, unlocked())
      .def(
          "start_timeline",
          [](self& own, const std::string& path) { own.comm.start_timeline(path); }, unlocked())
      .def(
          "stop_timeline", [](self& own) { own.comm.stop_timeline(); }, unlocked())
      .def(
          "shutdown", [](self& own, std::string_view reason) { own.comm.shutdown(reason); },
          unlocked());
}

}  // namespace hvcore::python
