// Data-parallel training, for any framework or none. docs/training.md explains it.
#pragma once

#include <hvcore/hvcore.hpp>
#include <hvcore/training/gradient_reducer.hpp>
#include <hvcore/training/metric_averages.hpp>
#include <hvcore/training/sampler.hpp>
#include <hvcore/training/warm_up.hpp>

#if defined(__CUDACC__)
#include <hvcore/training/cuda_arithmetic.hpp>
#endif
