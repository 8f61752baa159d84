// The framework's public interface.
#pragma once

#include <cstddef>
#include <functional>

namespace mini {

struct world;

/// In libmini_runtime. Calls `work` on that many ranks, which are threads.
[[gnu::visibility("default")]] void launch(int ranks,
                                           const std::function<void(world&, int rank)>& work);

/// In libmini_layers. Returns the point nearest to every rank's `target`, by gradient descent.
[[gnu::visibility("default")]] float fit(world& ranks, float target, std::size_t width);

}  // namespace mini
