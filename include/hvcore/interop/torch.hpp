// Includes everything for data-parallel training with LibTorch, PyTorch's C++ API. See
// docs/torch.md.
#pragma once

#include <hvcore/backends/any.hpp>
#include <hvcore/interop/torch/broadcast.hpp>
#include <hvcore/interop/torch/distributed_optimizer.hpp>
#include <hvcore/interop/torch/sync_batch_norm.hpp>
#include <hvcore/interop/torch/views.hpp>
#include <hvcore/training.hpp>
