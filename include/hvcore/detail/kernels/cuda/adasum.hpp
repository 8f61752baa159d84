// The CUDA kernels of Adasum, which cpu/adasum.hpp defines. Sums follow a fixed tree and use no
// atomics, so they are the same from run to run.
#pragma once

#include <cstddef>

#include <hvcore/detail/kernels/cpu/kernel_set.hpp>
#include <hvcore/detail/kernels/cuda/tiles.hpp>
#include <hvcore/detail/support/bytes.hpp>

namespace HVCORE_CUDA_NAMESPACE {

/// The first pass of a dot product leaves at most this many partial sums.
inline constexpr std::size_t max_partial_sums = 1024;

/// Adds up `own` over the threads of the block, all of which must call this. Thread 0 writes
/// `total`.
__device__ inline void sum_over_block(const dot_products& own, dot_products* total) {
  __shared__ double sums[3][block_size];  // NOLINT(*-avoid-c-arrays)
  sums[0][threadIdx.x] = own.ab;
  sums[1][threadIdx.x] = own.aa;
  sums[2][threadIdx.x] = own.bb;
  for (unsigned distance = block_size / 2; distance != 0; distance /= 2) {
    __syncthreads();
    for (unsigned which = 0; which < 3 && threadIdx.x < distance; ++which) {
      sums[which][threadIdx.x] += sums[which][threadIdx.x + distance];
    }
  }
  if (threadIdx.x == 0) {
    *total = {sums[0][0], sums[1][0], sums[2][0]};
  }
}

template <class T, std::size_t Width>
__device__ void add_products(const std::byte* a, const std::byte* b, std::size_t index,
                             dot_products& sums) {
  const pack<T, Width> from_a = load<T>(a, fragment<Width>{index});
  const pack<T, Width> from_b = load<T>(b, fragment<Width>{index});
  for (std::size_t i = 0; i < Width; ++i) {
    const double x = widen(from_a.values[i]);
    const double y = widen(from_b.values[i]);
    sums = {sums.ab + x * y, sums.aa + x * x, sums.bb + y * y};
  }
}

template <class T>
__global__ void __launch_bounds__(block_size)
    partial_dot_products(const std::byte* a, const std::byte* b, std::size_t count,
                         dot_products* partial) {
  constexpr std::size_t width = vector_width<T>;
  const std::size_t tail = count - count % width;
  dot_products sums;
  for (std::size_t index = thread_index() * width; index < tail; index += thread_count() * width) {
    add_products<T, width>(a, b, index, sums);
  }
  if (tail + thread_index() < count) {
    add_products<T, 1>(a, b, tail + thread_index(), sums);
  }
  sum_over_block(sums, partial + blockIdx.x);
}

/// An array of `count` partial dot products, which lie `stride` entries apart.
struct product_list {
  const dot_products* first;
  std::size_t count;
  std::size_t stride;

  /// Adds up the entries `start`, `start + step`, `start + 2 * step` and so on.
  [[nodiscard]] __device__ dot_products sum(std::size_t start, std::size_t step) const {
    dot_products sums;
    for (std::size_t index = start; index < count; index += step) {
      const dot_products& part = first[index * stride];
      sums = {sums.ab + part.ab, sums.aa + part.aa, sums.bb + part.bb};
    }
    return sums;
  }
};

/// Adds up the partial dot products, and must be launched with one block. It is a template because
/// a kernel in a header cannot be inline.
template <class = void>
__global__ void __launch_bounds__(block_size)
    total_dot_products(const product_list partial, dot_products* total) {
  sum_over_block(partial.sum(threadIdx.x, block_size), total);
}

template <class T>
struct weighted_sum {
  template <class Fragment>
  __device__ void operator()(const run& own, Fragment where) const {
    pack<T, Fragment::size> a = load<T>(own.to, where);
    const pack<T, Fragment::size> b = load<T>(own.from, where);
#pragma unroll
    for (std::size_t i = 0; i < Fragment::size; ++i) {
      const double sum = weight_a * widen(a.values[i]) + weight_b * widen(b.values[i]);
      a.values[i] = narrow<T>(static_cast<wide_t<T>>(sum));
    }
    store(own.to, where, a);
  }

  double weight_a;
  double weight_b;
};

/// Replaces each run's `to` by adasum(to, from).
template <class T>
__global__ void __launch_bounds__(block_size)
    combine_by_adasum(const __grid_constant__ run_table table, const product_list products) {
  const dot_products whole = products.sum(0, 1);
  const auto weight = [&](double squared_norm) {
    return squared_norm < negligible_squared_norm ? 1 : 1 - whole.ab / (2 * squared_norm);
  };
  process_tile<T, vector_width<T>, 2>(table, weighted_sum<T>{weight(whole.aa), weight(whole.bb)});
}

/// The Adasum kernels of one element type, and the number of elements in their packs.
struct adasum_method {
  void (*dot)(const std::byte*, const std::byte*, std::size_t, dot_products*);
  void (*combine)(run_table, product_list);
  std::size_t width;
};

inline adasum_method adasum_of(element_type type) {
  return with_floating_type<adasum_method>(type, []<class T>(T) {
    return adasum_method{&partial_dot_products<T>, &combine_by_adasum<T>, vector_width<T>};
  });
}

struct dot_job {
  element_type type;
  const std::byte* a;
  const std::byte* b;
  std::size_t count;
};

/// Enqueues the kernels that write the dot products of `job` to `total`. `partial` is scratch
/// memory with room for max_partial_sums entries.
inline void launch_dot(const dot_job& job, dot_products* partial, dot_products* total,
                       cudaStream_t stream) {
  const adasum_method method = adasum_of(job.type);
  const std::size_t blocks = blocks_for(divide_up(job.count, method.width), max_partial_sums);
  launch(method.dot, blocks, stream, job.a, job.b, job.count, partial);
  launch(&total_dot_products<>, 1, stream, {partial, blocks, 1}, total);
}

}  // namespace HVCORE_CUDA_NAMESPACE
