// Copies between a strided tensor and contiguous memory, on the GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hvcore/detail/kernels/cpu/strided.hpp>
#include <hvcore/detail/kernels/cuda/element.hpp>
#include <hvcore/shape.hpp>

namespace HVCORE_CUDA_NAMESPACE {

/// A strided copy. Its indices, extents and strides count units, which are the pieces that one
/// thread copies. If an element has several units, they form an extra, innermost extent.
struct strided_job {
  void* tensor;
  void* packed;
  bool gathers;
  std::size_t first;
  std::size_t count;
  std::size_t dimensions;
  std::size_t extents[max_extents + 1];     // NOLINT(*-avoid-c-arrays): for device code.
  std::ptrdiff_t strides[max_extents + 1];  // NOLINT(*-avoid-c-arrays)
};

template <class Unit>
__global__ void __launch_bounds__(block_size)
    copy_strided_units(const __grid_constant__ strided_job job) {
  for (std::size_t index = thread_index(); index < job.count; index += thread_count()) {
    Unit* scattered = static_cast<Unit*>(job.tensor);
    std::size_t rest = job.first + index;
    for (std::size_t d = job.dimensions; d-- > 0; rest /= job.extents[d]) {
      scattered += static_cast<std::ptrdiff_t>(rest % job.extents[d]) * job.strides[d];
    }
    Unit* const packed = static_cast<Unit*>(job.packed) + index;
    *(job.gathers ? packed : scattered) = *(job.gathers ? scattered : packed);
  }
}

/// Returns the kernel for units of `unit` bytes, which must be a power of two up to 16.
inline auto strided_kernel(std::size_t unit) -> void (*)(strided_job) {
  switch (unit) {
    case 1:
      return &copy_strided_units<std::uint8_t>;
    case 2:
      return &copy_strided_units<std::uint16_t>;
    case 4:
      return &copy_strided_units<std::uint32_t>;
    case 8:
      return &copy_strided_units<std::uint64_t>;
    default:
      return &copy_strided_units<uint4>;
  }
}

/// Enqueues on `stream` what detail::copy_strided() does on the CPU.
inline void launch_strided_copy(copy_direction direction, std::byte* tensor, const layout& where,
                                std::size_t element_size, std::size_t first, std::size_t count,
                                std::byte* packed, cudaStream_t stream) {
  // The unit is the largest power of two that divides both addresses and the size of an element.
  const std::size_t bits = reinterpret_cast<std::uintptr_t>(tensor) |
                           reinterpret_cast<std::uintptr_t>(packed) | element_size | vector_size;
  const std::size_t unit = bits & (0 - bits);
  const std::size_t units = element_size / unit;
  strided_job job{tensor,
                  packed,
                  direction == copy_direction::gather,
                  first * units,
                  count * units,
                  where.extents().size(),
                  {},
                  {}};
  for (std::size_t d = 0; d < job.dimensions; ++d) {
    job.extents[d] = where.extents()[d];
    job.strides[d] = where.stride(d) * static_cast<std::ptrdiff_t>(units);
  }
  if (units != 1) {
    job.extents[job.dimensions] = units;
    job.strides[job.dimensions++] = 1;
  }
  launch(strided_kernel(unit), blocks_for(job.count), stream, job);
}

}  // namespace HVCORE_CUDA_NAMESPACE
