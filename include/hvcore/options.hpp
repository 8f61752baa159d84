// The options of each collective. Every field has a default, so give only those that you need, in
// their order: `{.name = "loss", .op = reduce_op::average}`. Calls on host tensors ignore `stream`.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <initializer_list>
#include <iterator>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <hvcore/compression.hpp>
#include <hvcore/reduction.hpp>
#include <hvcore/space.hpp>

namespace hvcore {

/// The name by which ranks match a call. Calls with an empty name match by their order instead.
///
/// It keeps its own copy of the text, so options cannot dangle. It allocates only for a name of
/// more than 120 bytes.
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

/// A number of rows for each rank. It converts from a braced list or a range of any integer type.
/// A negative number is kept in two's complement, and the call that receives it throws usage_error.
class split_list : public std::vector<std::size_t> {
  using rows = std::vector<std::size_t>;

  /// An entry of a braced list, which would otherwise refuse a signed variable as narrowing.
  struct entry {
    template <std::convertible_to<std::size_t> Integer>
      requires(!std::floating_point<Integer>)
    entry(const Integer& given) : value(static_cast<std::size_t>(given)) {}  // NOLINT(*-explicit-*)

    std::size_t value;
  };

 public:
  split_list() = default;

  split_list(std::initializer_list<entry> entries) {
    reserve(entries.size());
    for (const entry& each : entries) {
      push_back(each.value);
    }
  }

  template <std::convertible_to<rows> Rows>
    requires(!std::same_as<std::remove_cvref_t<Rows>, split_list>)
  split_list(Rows&& given) {  // NOLINT(*-explicit-*, *-forwarding-reference-overload)
    rows converted = std::forward<Rows>(given);
    swap(converted);
  }

  template <class Range>
    requires(!std::convertible_to<const Range&, rows>) &&
            std::integral<std::iter_value_t<decltype(std::begin(std::declval<const Range&>()))>>
  split_list(const Range& given)  // NOLINT(*-explicit-*)
      : split_list(std::begin(given), std::end(given)) {}

  template <std::input_iterator Iterator>
  split_list(Iterator first, Iterator last) : rows(first, last) {}
};

/// The options of a call that takes nothing but a name.
struct call_options {
  call_name name{};  ///< The name by which the ranks match the call.
};

/// The result is `postscale * op(prescale * input of each rank)`.
struct allreduce_options {
  call_name name{};  ///< The name by which the ranks match the call.
  reduce_op op = reduce_op::sum;
  double prescale = 1;
  double postscale = 1;
  /// Assign a `hvcore::compression` to transfer floating-point elements in fewer bits.
  detail::compression_choice compression{};
  cuda_stream stream = nullptr;  ///< The stream that produces a GPU tensor.
};

/// The result is `postscale * op(prescale * input of each rank)`.
struct reduce_options {
  call_name name{};  ///< The name by which the ranks match the call.
  reduce_op op = reduce_op::sum;
  double prescale = 1;
  double postscale = 1;
  int root = 0;                  ///< The rank that receives the result.
  cuda_stream stream = nullptr;  ///< The stream that produces a GPU tensor.
};

/// The result is this rank's rows of `postscale * op(prescale * input of each rank)`.
struct reducescatter_options {
  call_name name{};  ///< The name by which the ranks match the call.
  reduce_op op = reduce_op::sum;
  double prescale = 1;
  double postscale = 1;
  cuda_stream stream = nullptr;  ///< The stream that produces a GPU tensor.
};

/// Each row of the result is `postscale * op(prescale * that row of each rank)`.
struct sparse_allreduce_options {
  call_name name{};               ///< The name by which the ranks match the call.
  reduce_op op = reduce_op::sum;  ///< It must be `sum` or `average`.
  double prescale = 1;
  double postscale = 1;
  cuda_stream stream = nullptr;  ///< The stream that produces a GPU tensor.
};

/// The options of scan() and exclusive_scan().
struct scan_options {
  call_name name{};               ///< The name by which the ranks match the call.
  reduce_op op = reduce_op::sum;  ///< It must not be `average` or `adasum`.
  cuda_stream stream = nullptr;   ///< The stream that produces a GPU tensor.
};

struct broadcast_options {
  call_name name{};              ///< The name by which the ranks match the call.
  int root = 0;                  ///< The rank whose tensor is sent.
  cuda_stream stream = nullptr;  ///< The stream that produces a GPU tensor.
};

struct allgather_options {
  call_name name{};              ///< The name by which the ranks match the call.
  cuda_stream stream = nullptr;  ///< The stream that produces a GPU tensor.
};

struct gather_options {
  call_name name{};              ///< The name by which the ranks match the call.
  int root = 0;                  ///< The rank that receives the rows.
  cuda_stream stream = nullptr;  ///< The stream that produces a GPU tensor.
};

struct scatter_options {
  call_name name{};  ///< The name by which the ranks match the call.
  int root = 0;      ///< The rank whose rows are sent.
  /// The number of consecutive rows for each rank. If it is empty, the rows are divided evenly.
  /// Only the root's splits count.
  split_list splits{};
  cuda_stream stream = nullptr;  ///< The stream that produces a GPU tensor.
};

/// Options that are written as a braced list in the call itself take a split_list as `splits`.
struct alltoall_options {
  call_name name{};  ///< The name by which the ranks match the call.
  /// The number of consecutive rows for each rank. If it is empty, the rows are divided evenly.
  std::vector<std::size_t> splits{};
  cuda_stream stream = nullptr;  ///< The stream that produces a GPU tensor.
};

/// The options of send() and recv().
struct message_options {
  call_name name{};              ///< A receive takes only the messages that have its name.
  cuda_stream stream = nullptr;  ///< The stream that last used a GPU tensor.
};

/// Stands in place of the peer when recv() is to take a message from whichever rank sends one. It
/// is not -1, so that `rank() - 1` on rank 0 is an error.
inline constexpr int any_rank = -32767;

struct shrink_options {
  /// Requires a quorum, which prevents a split brain. Over a network, silent ranks may still be
  /// running behind a broken link. So the survivors go on only if they outnumber the silent ranks,
  /// or are as many and include the lowest rank. Ranks that are known to have ended do not count.
  /// HVCORE_NEEDS_MAJORITY=0 turns this off too.
  bool needs_majority = true;
};

}  // namespace hvcore
