// This is the framework's public interface. It does not mention hvcore.
#pragma once

#include <cstddef>
#include <functional>

namespace mini {

struct world;

/// Calls `work` on each of `ranks` threads. libmini_runtime defines this function.
[[gnu::visibility("default")]] void launch(int ranks,
                                           const std::function<void(world&, int rank)>& work);

/// Finds the point that is nearest to all ranks' `target`s by gradient descent, and returns its
/// last coordinate. Every rank must call this function, which libmini_layers defines.
[[gnu::visibility("default")]] float fit(world& ranks, float target, std::size_t width);

}  // namespace mini
