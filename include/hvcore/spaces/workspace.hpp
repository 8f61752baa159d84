// What the collectives do with memory besides sending it. They are written once against this, and
// never touch a tensor's bytes themselves, so they run in any space.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <hvcore/kernels/convert.hpp>
#include <hvcore/kernels/kernel_set.hpp>
#include <hvcore/kernels/strided.hpp>
#include <hvcore/reduction.hpp>

namespace hvcore::detail {

/// The caller's memory for an input or output. A joined rank has none, nor has the output of a
/// rank that wants none.
struct endpoint {
  std::byte* data = nullptr;
  const layout* strided = nullptr;  ///< Null if the elements are contiguous.

  /// Whether a backend can use `data` as it is.
  [[nodiscard]] bool is_direct() const { return data != nullptr && strided == nullptr; }
};

enum class scratch : std::uint8_t {
  staging,   ///< Tensors, packed.
  spare,     ///< A second copy, for one side of a conversion or exchange.
  incoming,  ///< Other ranks' contributions to this rank's shard.
  relay,     ///< For a link that is made of other links.
};

inline constexpr std::size_t scratch_count = 4;

/// `element / divisor * factor` as another floating-point type, or the same.
struct conversion {
  element_type from = element_type::opaque;
  element_type to = element_type::opaque;
  double factor = 1;
  int divisor = 1;                 ///< Only if the types are the same.
  convert_kernel codec = nullptr;  ///< For the CPU, if the types differ.
  reduce_kernel scaler = nullptr;  ///< For the CPU, if not.

  [[nodiscard]] bool changes_anything() const { return from != to || factor != 1 || divisor != 1; }
};

/// Two vectors of one of Adasum's pairs.
struct vector_pair {
  element_type type;
  const kernel_set* kernels;  ///< For the CPU.
  std::byte* a;
  const std::byte* b;
  std::size_t count;
};

/// A reduction of more inputs than this has them evenly spaced.
inline constexpr std::size_t max_scattered_inputs = 64;

/// The calls take effect in order, and in order with the space's data_link; on a GPU, later than
/// they return. Consecutive contiguous copies and conversions in one direction may run at once.
class workspace {
 public:
  workspace() = default;
  workspace(const workspace&) = delete;
  workspace& operator=(const workspace&) = delete;
  virtual ~workspace() = default;

  /// At least `size` bytes. Growing discards the contents.
  virtual std::byte* reserve(scratch which, std::size_t size) = 0;

  /// Frees each scratch buffer that is larger than `size`.
  virtual void trim(std::size_t size) = 0;

  /// Copies the elements numbered `first` to `first + count` to or from contiguous memory.
  virtual void copy(copy_direction direction, const endpoint& tensor, std::size_t element_size,
                    std::size_t first, std::size_t count, std::byte* packed) = 0;

  virtual void convert(copy_direction direction, const conversion& how, const std::byte* from,
                       std::byte* to, std::size_t count) = 0;

  /// As a reduce_kernel.
  virtual void reduce(const reduction& how, std::span<const std::byte* const> inputs,
                      std::byte* output, std::size_t count) = 0;

  /// Writes the `dot_products` of a pair.
  virtual void dot(const vector_pair& pair, std::byte* products) = 0;

  /// Replaces `a` by adasum(a, b). The whole vectors' products are the sum of `parts` of them,
  /// which lie `stride` bytes apart.
  virtual void adasum(const vector_pair& pair, const std::byte* products, std::size_t parts,
                      std::size_t stride) = 0;

  /// Applies the factors of `rule` to one array, in place or into another.
  void scale(reduction how, const reduce_rule& rule, const std::byte* from, std::byte* to,
             std::size_t count) {
    how.rule = rule;
    reduce(how, {&from, 1}, to, count);
  }
};

}  // namespace hvcore::detail
