// Includes everything for data-parallel training with any framework or none: the gradient reducer,
// the sampler, metric averages and the learning-rate warm-up. See docs/training.md.
#pragma once

#include <hvcore/hvcore.hpp>
#include <hvcore/training/gradient_reducer.hpp>
#include <hvcore/training/metric_averages.hpp>
#include <hvcore/training/sampler.hpp>
#include <hvcore/training/warm_up.hpp>

#if defined(__CUDACC__)
#include <hvcore/detail/training/cuda_arithmetic.hpp>
#endif
