// Elements in kernels: their types, and packs of them that move 16 bytes at a time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include <hvcore/cuda/runtime.hpp>
#include <hvcore/element.hpp>

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

namespace HVCORE_CUDA_NAMESPACE {

/// Returns `visit(T{})`, where T is how kernels see a floating-point `type`.
template <class Visit>
auto with_floating_type(element_type type, Visit visit) {
  switch (type) {
    case element_type::float16:
      return visit(__half{});
    case element_type::bfloat16:
      return visit(__nv_bfloat16{});
    case element_type::float32:
      return visit(float{});
    default:
      return visit(double{});
  }
}

/// Likewise for any type that can be reduced.
template <class Visit>
auto with_type(element_type type, Visit visit) {
  switch (type) {
    case element_type::int8:
      return visit(std::int8_t{});
    case element_type::int16:
      return visit(std::int16_t{});
    case element_type::int32:
      return visit(std::int32_t{});
    case element_type::int64:
      return visit(std::int64_t{});
    case element_type::boolean:
    case element_type::uint8:
      return visit(std::uint8_t{});
    case element_type::uint16:
      return visit(std::uint16_t{});
    case element_type::uint32:
      return visit(std::uint32_t{});
    case element_type::uint64:
      return visit(std::uint64_t{});
    default:
      return with_floating_type(type, visit);
  }
}

template <class T>
inline constexpr bool is_half = std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;

/// The type in which arithmetic on `T` is done.
template <class T>
using wide_t = std::conditional_t<is_half<T>, float, T>;

template <class T>
__device__ wide_t<T> widen(T value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half2float(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __bfloat162float(value);
  } else {
    return value;
  }
}

template <class T>
__device__ T narrow(wide_t<T> value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(value);
  } else {
    return value;
  }
}

// Rounded as on the CPU: never fused with an addition, nor approximated.
__device__ inline float multiply(float a, float b) {
  return __fmul_rn(a, b);
}
__device__ inline double multiply(double a, double b) {
  return __dmul_rn(a, b);
}
__device__ inline float divide(float a, float b) {
  return __fdiv_rn(a, b);
}
__device__ inline double divide(double a, double b) {
  return __ddiv_rn(a, b);
}

inline constexpr std::size_t vector_size = sizeof(uint4);

template <class T>
inline constexpr std::size_t vector_width = vector_size / sizeof(T);

/// Elements in registers.
template <class T, std::size_t Width>
struct pack {
  T values[Width];
};

/// Calls `access(Unit{})` with the widest unit in which a pack at `address` can move. Neighbouring
/// threads' narrow accesses still share their transactions.
template <class T, std::size_t Width, class Access>
__device__ void with_widest_unit(const std::byte* address, Access access) {
  constexpr std::size_t size = Width * sizeof(T);
  using widest = std::conditional_t<size % 16 == 0, uint4, std::conditional_t<size == 8, uint2, T>>;
  using word = std::conditional_t<(sizeof(T) < 4 && size >= 4), std::uint32_t, T>;
  const auto bits = reinterpret_cast<std::uintptr_t>(address);
  if (bits % sizeof(widest) == 0) {
    access(widest{});
  } else if (bits % sizeof(word) == 0) {
    access(word{});
  } else {
    access(T{});
  }
}

/// What a thread takes at once: `Depth` packs of `Width` consecutive elements, each a block's worth
/// of packs after the last. More depth keeps more loads in flight.
template <std::size_t Width, std::size_t Depth = 1>
struct stripe {
  static constexpr std::size_t width = Width;
  static constexpr std::size_t size = Width * Depth;

  std::size_t first;  ///< The index of its first element.

  /// Calls `move(unit in memory, number of the unit in a pack of all the elements)`.
  template <class T, class Unit, class Byte, class Move>
  __device__ void for_each_unit(Byte* array, Move move) const {
    constexpr std::size_t units_in_pack = Width * sizeof(T) / sizeof(Unit);
    Unit* const start = reinterpret_cast<Unit*>(array + first * sizeof(T));
#pragma unroll
    for (std::size_t i = 0; i < Depth * units_in_pack; ++i) {
      move(start[i / units_in_pack * units_in_pack * block_size + i % units_in_pack], i);
    }
  }
};

template <class T, class Stripe>
__device__ pack<T, Stripe::size> load(const std::byte* array, Stripe where) {
  pack<T, Stripe::size> loaded;
  with_widest_unit<T, Stripe::width>(array + where.first * sizeof(T), [&](auto unit) {
    using unit_type = decltype(unit);
    unit_type units[sizeof(loaded) / sizeof(unit)];
    where.template for_each_unit<T, const unit_type>(
        array, [&](const unit_type& from, std::size_t i) { units[i] = from; });
    memcpy(static_cast<void*>(&loaded), units, sizeof(loaded));
  });
  return loaded;
}

template <class T, class Stripe>
__device__ void store(std::byte* array, Stripe where, const pack<T, Stripe::size>& stored) {
  with_widest_unit<T, Stripe::width>(array + where.first * sizeof(T), [&](auto unit) {
    using unit_type = decltype(unit);
    unit_type units[sizeof(stored) / sizeof(unit)];
    memcpy(static_cast<void*>(units), &stored, sizeof(stored));
    where.template for_each_unit<T, unit_type>(
        array, [&](unit_type& to, std::size_t i) { to = units[i]; });
  });
}

/// Of the calling thread, in the whole grid.
__device__ inline std::size_t thread_index() {
  return std::size_t{blockIdx.x} * block_size + threadIdx.x;
}

__device__ inline std::size_t thread_count() {
  return std::size_t{gridDim.x} * block_size;
}

/// For a kernel whose threads each take every thread_count()th item.
inline std::size_t blocks_for(std::size_t items, std::size_t most = 1 << 14) {
  const std::size_t blocks = (items + block_size - 1) / block_size;
  return blocks < most ? blocks : most;
}

}  // namespace HVCORE_CUDA_NAMESPACE

// NOLINTEND(*-avoid-c-arrays)
