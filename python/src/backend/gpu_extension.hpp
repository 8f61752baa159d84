// Extends a host backend to CUDA tensors, through the plugin hvcore._nccl.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include <hvcore/detail/transport/device.hpp>

#include "host_backend.hpp"
#include "plugin_loader.hpp"

namespace hvcore::python {

/// What hvcore._nccl offers: the constructor of a cuda_device, and two of its member functions.
struct gpu_table {
  std::unique_ptr<detail::device> (*make_device)(host_backend& host,
                                                 const detail::device_context& context,
                                                 std::optional<int> ordinal);
  void (*attach)(detail::device& gpu, int ordinal);
  std::optional<int> (*choice)(const detail::device& gpu);
};

/// The part of a backend that knows about the rank's GPU. A default-constructed one has no GPU.
class gpu_extension {
 public:
  gpu_extension() = default;

  /// Uses the GPU `ordinal`, or one that follows from the local rank. Throws load_error.
  ///
  /// With `attaches_later`, it leaves the GPU alone until attach() is called. The job may never do
  /// that, so attach() then throws the load_error in place of this constructor.
  gpu_extension(std::optional<int> ordinal, bool attaches_later)
      : ordinal_(ordinal), attaches_later_(attaches_later) {
    try {
      table_ = &nccl.load();
    } catch (const load_error& problem) {
      load_problem_ = detail::concat({"CUDA tensors need NCCL, but ", problem.what()});
      if (!attaches_later) {
        throw load_error(load_problem_);
      }
    }
  }

  /// Returns null if there is no GPU. `host` must outlive the result.
  std::unique_ptr<detail::device> connect(host_backend& host,
                                          const detail::device_context& context) {
    if (table_ == nullptr) {
      return nullptr;
    }
    std::unique_ptr<detail::device> made = table_->make_device(host, context, ordinal_);
    device_ = made.get();
    if (!attaches_later_) {
      made->connect();
    }
    return made;
  }

  /// Returns the extension for a subgroup or for the survivors, in which the rank keeps its GPU.
  [[nodiscard]] gpu_extension successor() const {
    gpu_extension next = *this;
    next.ordinal_ = device_ != nullptr ? table_->choice(*device_) : ordinal_;
    next.device_ = nullptr;
    return next;
  }

  /// Chooses the GPU, unless that has been done.
  void attach(int ordinal) const {
    if (!load_problem_.empty()) {
      throw load_error(load_problem_);
    }
    if (device_ != nullptr) {
      table_->attach(*device_, ordinal);
    }
  }

  [[nodiscard]] bool takes_cuda() const { return device_ != nullptr; }

  /// Returns whether the ranks have connected their GPUs.
  [[nodiscard]] bool is_connected() const { return takes_cuda() && device_->is_connected(); }

 private:
  static constexpr plugin<gpu_table> nccl{"hvcore._nccl", "NCCL"};

  const gpu_table* table_ = nullptr;
  std::string load_problem_;
  std::optional<int> ordinal_;
  bool attaches_later_ = false;
  detail::device* device_ = nullptr;  // The communicator owns it, and this object too.
};

}  // namespace hvcore::python
