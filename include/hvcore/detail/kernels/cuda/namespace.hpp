// Defines HVCORE_CUDA_NAMESPACE, an inline namespace named after the GPU architectures that the
// file is compiled for. Without it, two libraries built for different architectures would share
// hvcore's inline functions, and one of them would launch the other's kernels.
#pragma once

#include <hvcore/detail/support/build_mode.hpp>

#if !defined(__CUDACC__)
#error "hvcore: the GPU backends hold kernels, so compile this file as CUDA (a .cu file)"
#endif

#define HVCORE_JOIN_16(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, ...) \
  for_##a##b##c##d##e##f##g##h##i##j##k##l##m##n##o##p
#define HVCORE_JOIN(...) HVCORE_JOIN_16(__VA_ARGS__, , , , , , , , , , , , , , , , )

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define HVCORE_CUDA_NAMESPACE hvcore::detail::cuda::inline HVCORE_JOIN(__CUDA_ARCH_LIST__)
