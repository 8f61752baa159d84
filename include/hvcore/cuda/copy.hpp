// Gathering tensors into a buffer and scattering them out, converted and scaled in the same pass.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <hvcore/cuda/tiles.hpp>

namespace HVCORE_CUDA_NAMESPACE {

/// `element / divisor * factor`.
struct scaling {
  double factor = 1;
  int divisor = 1;

  friend bool operator==(const scaling&, const scaling&) = default;
};

template <class From, class To>
struct converter {
  using wide = std::common_type_t<wide_t<From>, wide_t<To>>;
  static constexpr std::size_t depth = depth_for(vector_width<To>, sizeof(wide));

  template <class Stripe>
  __device__ void operator()(const run& own, Stripe where) const {
    const pack<From, Stripe::size> given = load<From>(own.from, where);
    if constexpr (std::is_integral_v<From>) {
      store(own.to, where, given);
    } else {
      pack<To, Stripe::size> result;
#pragma unroll
      for (std::size_t i = 0; i < Stripe::size; ++i) {
        wide value = widen(given.values[i]);
        value = scale.divisor != 1 ? divide(value, static_cast<wide>(scale.divisor)) : value;
        value = multiply(value, static_cast<wide>(scale.factor));
        result.values[i] = narrow<To>(static_cast<wide_t<To>>(value));
      }
      store(own.to, where, result);
    }
  }

  scaling scale;
};

/// Integers are only copied.
template <class From, class To>
__global__ void __launch_bounds__(block_size)
    convert_runs(const __grid_constant__ run_table table, const scaling scale) {
  process_tile<To, vector_width<To>, converter<From, To>::depth>(table, converter<From, To>{scale});
}

/// What is done to every run of one launch. By default their bytes are copied.
struct copy_method {
  void (*kernel)(run_table, scaling) = &convert_runs<std::uint8_t, std::uint8_t>;
  std::size_t width = vector_size;
  scaling scale{};

  friend bool operator==(const copy_method&, const copy_method&) = default;
};

/// Between float or double, and itself or a half type. Any other pair has no kernel.
inline copy_method converting(element_type from, element_type to, const scaling& scale) {
  return with_floating_type(from, [&]<class From>(From) {
    return with_floating_type(to, [&]<class To>(To) {
      if constexpr (is_half<From> != is_half<To> || (std::is_same_v<From, To> && !is_half<To>)) {
        return copy_method{&convert_runs<From, To>, vector_width<To>, scale};
      } else {
        return copy_method{nullptr};
      }
    });
  });
}

/// Collects independent copies, and launches them together.
class copy_batch {
 public:
  explicit copy_batch(cudaStream_t stream) : stream_(stream) {}

  void add(const run& next, const copy_method& method = {}) {
    if (next.count == 0 || (next.from == next.to && method == copy_method{})) {
      return;
    }
    if (table_.is_full() || method != method_) {
      flush();
    }
    method_ = method;
    table_.add(next, method.width);
  }

  void flush() {
    launch(method_.kernel, table_.tiles(), stream_, table_, method_.scale);
    table_.size = 0;
  }

 private:
  cudaStream_t stream_;
  copy_method method_;
  run_table table_;
};

}  // namespace HVCORE_CUDA_NAMESPACE
