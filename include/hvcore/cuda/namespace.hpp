// Inline functions that launch kernels would collide between libraries built for different GPUs,
// and one would run the other's. So they live in a namespace named after the architectures.
#pragma once

#if !defined(__CUDACC__)
#error "hvcore: the GPU backends hold kernels, so compile this file as CUDA (a .cu file)"
#endif

#define HVCORE_JOIN_16(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, ...) \
  for_##a##b##c##d##e##f##g##h##i##j##k##l##m##n##o##p
#define HVCORE_JOIN(...) HVCORE_JOIN_16(__VA_ARGS__, , , , , , , , , , , , , , , , )

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define HVCORE_CUDA_NAMESPACE hvcore::detail::cuda::inline HVCORE_JOIN(__CUDA_ARCH_LIST__)
