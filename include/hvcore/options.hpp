// The options of each collective. Every field has a default; give those you need, in order.
// `stream` is the one that produces a tensor in cuda_space; host tensors ignore it.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include <hvcore/compression.hpp>
#include <hvcore/reduction.hpp>
#include <hvcore/space.hpp>

namespace hvcore {

/// The name by which ranks match a call; empty for an unnamed call. It keeps its own copy of the
/// text, so options cannot dangle, and allocates only for unusually long names.
class call_name {
 public:
  call_name() noexcept {}  // NOLINT(*-use-equals-default): spares zeroing the unused characters.

  template <class Text>
    requires std::convertible_to<const Text&, std::string_view>
  call_name(const Text& text) {  // NOLINT(*-explicit-*)
    assign(text);
  }

  call_name(const call_name& other) { assign(other.view()); }

  call_name& operator=(const call_name& other) {
    if (this != &other) {
      assign(other.view());
    }
    return *this;
  }

  ~call_name() = default;

  void assign(std::string_view text) {
    if (text.size() <= short_.size()) {
      text.copy(short_.data(), text.size());
    } else {
      assign_long(text);
    }
    size_ = text.size();
  }

  [[nodiscard]] std::string_view view() const {
    return {size_ <= short_.size() ? short_.data() : long_.data(), size_};
  }

  [[nodiscard]] bool empty() const { return size_ == 0; }

 private:
  [[gnu::cold, gnu::noinline]] void assign_long(std::string_view text) {
    long_ = std::string(text);
  }

  std::size_t size_ = 0;
  std::array<char, 120> short_;
  std::string long_;
};

/// For calls that take nothing but a name.
struct call_options {
  call_name name{};
};

/// The result is `postscale * op(prescale * input of each rank)`.
struct allreduce_options {
  call_name name{};
  reduce_op op = reduce_op::sum;
  double prescale = 1;
  double postscale = 1;
  detail::compression_choice compression{};  ///< A `hvcore::compression`.
  cuda_stream stream = nullptr;
};

struct reduce_options {
  call_name name{};
  reduce_op op = reduce_op::sum;
  double prescale = 1;
  double postscale = 1;
  int root = 0;
  cuda_stream stream = nullptr;
};

struct reducescatter_options {
  call_name name{};
  reduce_op op = reduce_op::sum;
  double prescale = 1;
  double postscale = 1;
  cuda_stream stream = nullptr;
};

/// `op` is sum or average.
struct sparse_allreduce_options {
  call_name name{};
  reduce_op op = reduce_op::sum;
  double prescale = 1;
  double postscale = 1;
  cuda_stream stream = nullptr;
};

struct broadcast_options {
  call_name name{};
  int root = 0;
  cuda_stream stream = nullptr;
};

struct allgather_options {
  call_name name{};
  cuda_stream stream = nullptr;
};

struct alltoall_options {
  call_name name{};
  /// How many consecutive rows go to each rank. Empty means equal parts.
  std::vector<std::size_t> splits{};
  cuda_stream stream = nullptr;
};

struct shrink_options {
  /// Over a network, ranks that are silent may be going on behind a broken link. So the survivors
  /// go on only if they outnumber those, or match them and include the lowest rank. Ranks that are
  /// known to have ended do not count.
  bool needs_majority = true;
};

}  // namespace hvcore
