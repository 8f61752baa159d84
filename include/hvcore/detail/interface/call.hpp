// A call in the form in which the typed API hands it to the engine.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include <hvcore/any_view.hpp>
#include <hvcore/config.hpp>
#include <hvcore/detail/interface/messenger_factory.hpp>
#include <hvcore/detail/interface/output_allocator.hpp>
#include <hvcore/detail/negotiation/call_header.hpp>
#include <hvcore/detail/support/function_ref.hpp>

namespace hvcore::detail {

struct setup_context;

/// The work of a set-up call. The holder of the progress token does it once the call is matched.
using setup_action = function_ref<void(const setup_context&)>;

/// How a joined rank finds the code for the other ranks' calls, which it learns of at run time.
struct join_lookups {
  algorithm (*find_algorithm)(collective) = nullptr;

  // These two are null unless the backend can cross a network, where a joined rank shares the
  // arithmetic of a sum. They make a header-only program compile the kernels of every type.
  const kernel_set* (*find_kernels)(element_type) = nullptr;
  const compression_kernels* (*find_codecs)(element_type) = nullptr;
};

/// What the CPU needs in order to reduce elements of a narrow type as floats.
struct widening_kernels {
  const kernel_set* for_float = nullptr;
  codec (*find_codec)(element_type narrow) = nullptr;
};

/// Whether a reduction of `input` elements into `output` elements widens its input.
constexpr bool widens(element_type input, element_type output) {
  return is_half(input) && output == element_type::float32;
}

/// Refers to the caller's arguments. The engine copies what it needs when the call is submitted.
struct call {
  call_header header{};
  std::string_view name{};
  view_list inputs{};
  /// Empty if the call is `in_place`. If `result` allocates the outputs, or this rank gets none,
  /// then any views in this list only say which element types the outputs have.
  view_list outputs{};
  bool in_place = false;
  std::span<const std::size_t> splits{};
  std::string_view details{};           ///< See descriptor::details.
  std::string_view validation_error{};  ///< Not empty if the API has already found the call wrong.
  const compression_kernels* codecs = nullptr;
  const widening_kernels* widening = nullptr;  ///< Null if the CPU cannot have to widen an input.
  algorithm run = nullptr;
  const join_lookups* lookups = nullptr;  ///< Only a join has them.
  const setup_action* action = nullptr;
  output_allocator* result = nullptr;
  cuda_stream stream = nullptr;
  messenger_factory make_messenger = nullptr;  ///< Only a send or a receive has it.
  /// If this is positive, it replaces config::timeout while the call waits for the other ranks to
  /// make theirs.
  seconds own_timeout{};

  [[nodiscard]] bool is_message() const { return make_messenger != nullptr; }
  [[nodiscard]] bool on_device() const { return inputs.size() != 0 && inputs[0].on_device; }

  /// Whether tensor `index`, whose input has the type `input`, is reduced into a wider output.
  [[nodiscard]] bool is_widened(std::size_t index, element_type input) const {
    return is_half(input) && index < outputs.size() && widens(input, outputs[index].element.type);
  }

  /// Whether `rank` has tensors to write to from the start, which may be the inputs themselves.
  [[nodiscard]] bool has_outputs(int rank) const {
    switch (traits_of(header.kind).outputs) {
      case output_rule::on_all_ranks:
        return true;
      case output_rule::on_root:
        return header.root == rank;
      case output_rule::shards:
        return result == nullptr;
      case output_rule::none:
        break;
    }
    return in_place;
  }
};

}  // namespace hvcore::detail
