// The allreduce of a contiguous array among the members of a rank_group. Every algorithm combines
// each element in the order of the members, so all of them give the same bits.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include <hvcore/detail/support/buffer.hpp>
#include <hvcore/detail/transport/bruck_alltoall.hpp>
#include <hvcore/detail/transport/network_movement.hpp>

namespace hvcore::detail {

enum class allreduce_method : std::uint8_t {
  /// Each member sends its whole array to every other, and reduces all of them itself.
  exchange,

  /// The array is cut into one part for each member. Each gets its part from every other, reduces
  /// it, and sends the result to every other.
  direct,

  /// This is `direct`, but the parts travel by Bruck's alltoall and a logarithmic allgather.
  logarithmic,

  /// A partial result passes from the first member to the last in a pipeline, and the result goes
  /// on around the ring. It needs a reduction whose partial results are exact in the element type.
  ring,
};

/// What a network_reducer does to each array.
struct network_reduction {
  reduction how{};
  conversion narrowing{};  ///< Converts the result, if the inputs have been widened to float.

  /// If this is not null, the elements are floats in host memory, the operation is a sum without a
  /// prescale factor, and all that travels is quantised. The method must not be `ring`.
  const quantiser* quantised = nullptr;

  allreduce_method method = allreduce_method::direct;
};

/// One array that a network_reducer works on. `output` may start where `input` does.
struct network_array {
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  std::size_t count = 0;
  std::size_t longest = 0;       ///< At least `count`, and the same on all ranks of all groups.
  std::byte* scratch = nullptr;  ///< It has network_reducer::scratch_size(longest) bytes.
};

/// Takes each array through start(), reduce() and finish(). A transfer may be under way between
/// them. To pipeline arrays, call start(i), reduce(i - 1) and finish(i - 2) in turn.
class network_reducer {
 public:
  network_reducer(rank_group& group, workspace& work) : group_(group), work_(work) {}

  /// Sets the reduction of the arrays that follow. None may be under way.
  void prepare(const network_reduction& plan) {
    plan_ = plan;
    wide_ = plan.how.element.size;
    narrow_ = narrows() ? traits_of(plan.narrowing.to).size : wide_;
  }

  [[nodiscard]] std::size_t scratch_size(std::size_t longest) const {
    if (plan_.method == allreduce_method::ring) {
      return 2 * ring_message_size(group_.size(), longest * wide_);
    }
    const std::size_t copies = plan_.method == allreduce_method::logarithmic ? 2 : 1;
    return copies * parts_size(longest) + (is_quantised() ? aligned(sent_size(longest)) : 0);
  }

  void start(const network_array& array) {
    if (is_quantised()) {
      plan_.quantised->quantise(array.input, quantised(array).data(), array.count);
    }
    if (plan_.method == allreduce_method::exchange || plan_.method == allreduce_method::direct) {
      start_sending_parts(array);
    }
  }

  void reduce(const network_array& array) {
    switch (plan_.method) {
      case allreduce_method::exchange:
        group_.finish();
        return reduce_own_part(array, group_.keeps_own_values());
      case allreduce_method::direct:
        group_.finish();
        reduce_own_part(array, group_.keeps_own_values());
        return start_sending_results(array);
      case allreduce_method::logarithmic:
        exchange_parts_in_logarithmic_steps(array);
        reduce_own_part(array, false);
        return logarithmic_allgather(
            group_,
            [&](std::size_t first, std::size_t last) { return results(array, first, last); },
            result_size(part_length(array.longest)));
      case allreduce_method::ring:
        return reduce_around_ring(array);
    }
  }

  void finish(const network_array& array) {
    if (plan_.method == allreduce_method::direct) {
      group_.finish();
    }
    if (is_quantised() && !is_exchange()) {
      const std::byte* const blocks = quantised(array).data();
      plan_.quantised->sum({&blocks, 1}, array.output, array.count);
    }
  }

 private:
  static std::size_t aligned(std::size_t size) { return round_up(size, cache_line); }

  [[nodiscard]] bool is_quantised() const { return plan_.quantised != nullptr; }
  [[nodiscard]] bool is_exchange() const { return plan_.method == allreduce_method::exchange; }
  [[nodiscard]] bool narrows() const { return plan_.narrowing.changes_anything(); }

  /// These return the bytes in which `count` inputs or results travel.
  [[nodiscard]] std::size_t sent_size(std::size_t count) const {
    return is_quantised() ? divide_up(count, quantised_block_length) * quantised_block_size
                          : count * wide_;
  }
  [[nodiscard]] std::size_t result_size(std::size_t count) const {
    return is_quantised() ? sent_size(count) : count * narrow_;
  }

  /// Returns the number of elements in a full part. The rounding keeps direct parts aligned, and
  /// leaves a short array with only a few of them. Bruck's alltoall would have to send the padding.
  [[nodiscard]] std::size_t part_length(std::size_t longest) const {
    const std::size_t unit = plan_.method == allreduce_method::logarithmic ? 1 : 64;
    return round_up(divide_up(longest, is_exchange() ? 1 : group_.size()),
                    is_quantised() ? quantised_block_length : unit);
  }

  /// Returns the room for a part from every member.
  [[nodiscard]] std::size_t parts_size(std::size_t longest) const {
    return aligned(group_.size() * sent_size(part_length(longest)));
  }

  /// Returns the end of the scratch memory, which holds the quantised input and then the result.
  [[nodiscard]] mutable_bytes quantised(const network_array& array) const {
    return {array.scratch + scratch_size(array.longest) - aligned(sent_size(array.longest)),
            sent_size(array.count)};
  }

  /// Returns what this member contributes to the part of `member`.
  [[nodiscard]] const_bytes input_for(const network_array& array, std::size_t member) const {
    const std::byte* const all = is_quantised() ? quantised(array).data() : array.input;
    const std::size_t part = sent_size(part_length(array.longest));
    return window(const_bytes(all, sent_size(array.count)), is_exchange() ? 0 : member * part,
                  part);
  }

  /// Returns the results of the members from `first` up to `last`, as they travel.
  [[nodiscard]] mutable_bytes results(const network_array& array, std::size_t first,
                                      std::size_t last) const {
    std::byte* const all = is_quantised() ? quantised(array).data() : array.output;
    const std::size_t part = result_size(part_length(array.longest));
    return window(mutable_bytes(all, result_size(array.count)), first * part,
                  (last - first) * part);
  }

  void start_sending_parts(const network_array& array) {
    const std::size_t part = sent_size(part_length(array.longest));
    const std::size_t own = input_for(array, group_.self()).size();
    const auto receive_from = [&](std::size_t member) {
      const bool stays = member == group_.self() && group_.keeps_own_values();
      return mutable_bytes(array.scratch + member * part, stays ? 0 : own);
    };
    group_.start_alltoall([&](std::size_t member) { return input_for(array, member); },
                          receive_from, part);
  }

  void start_sending_results(const network_array& array) {
    const auto result_of = [&](std::size_t member) { return results(array, member, member + 1); };
    group_.start_alltoall([&](std::size_t /*member*/) { return result_of(group_.self()); },
                          result_of, result_size(part_length(array.longest)));
  }

  /// Reduces the parts at the start of the scratch memory. If `own_stayed`, this member's is still
  /// in the input.
  void reduce_own_part(const network_array& array, bool own_stayed) {
    const std::size_t length = part_length(array.longest);
    const std::size_t first = is_exchange() ? 0 : group_.self() * length;
    if (first >= array.count) {
      return;
    }
    const std::size_t count = std::min(length, array.count - first);
    const std::byte* const own = own_stayed ? input_for(array, group_.self()).data() : nullptr;
    const auto parts = group_.arrays(array.scratch, sent_size(length), own);
    std::byte* const output = array.output + first * narrow_;
    if (!is_quantised()) {
      return reduce_to_result(parts, output, count, array.scratch);
    }
    plan_.quantised->sum(parts, output, count);
    if (plan_.how.rule.divisor != 1 || plan_.how.rule.postscale != 1) {
      work_.scale(plan_.how, plan_.how.rule, output, output, count);
    }
    if (!is_exchange()) {
      plan_.quantised->quantise(output, quantised(array).data() + sent_size(first), count);
    }
  }

  /// `spare` has room for `count` inputs, and may be one of them.
  void reduce_to_result(std::span<const std::byte* const> inputs, std::byte* output,
                        std::size_t count, std::byte* spare) {
    work_.reduce(plan_.how, inputs, narrows() ? spare : output, count);
    if (narrows()) {
      work_.convert(copy_direction::scatter, plan_.narrowing, spare, output, count);
    }
  }

  /// Leaves this member's part from every member at the start of the scratch memory.
  void exchange_parts_in_logarithmic_steps(const network_array& array) {
    const std::size_t members = group_.size();
    const std::size_t longest_part = sent_size(part_length(array.longest));
    // A rank that belongs to no group has an empty array, and must not send the padding either.
    const std::size_t part = array.count != 0 ? longest_part : 0;
    const mutable_bytes slots(array.scratch + parts_size(array.longest), members * part);
    const auto part_for = [&](std::size_t member) { return input_for(array, member); };
    bruck_alltoall(group_, work_, part_for, slots, array.scratch, longest_part);
    const std::size_t to_end = (members - group_.self()) * part;
    work_.copy_span(copy_direction::gather, slots.first(to_end),
                    array.scratch + group_.self() * part);
    work_.copy_span(copy_direction::gather, slots.subspan(to_end), array.scratch);
  }

  /// In each step, a member passes on one partial result and one result. Member `m` sends its first
  /// partial result in step `m`, so the last member sends the first result in step `members - 1`.
  void reduce_around_ring(const network_array& array) {
    const std::size_t members = group_.size();
    const std::size_t self = group_.self();
    const std::size_t size = ring_message_size(members, array.longest * wide_);
    const std::size_t narrowed = size / wide_ * narrow_;
    const const_bytes input(array.input, array.count * wide_);
    const mutable_bytes output(array.output, array.count * narrow_);
    std::byte* const incoming = array.scratch;
    std::byte* const partial = array.scratch + size;
    const bool is_last = self + 1 == members;
    const std::size_t first_result = is_last ? self : members + self;  // When this one sends it.
    const mutable_bytes results_out = self + 2 != members ? output : mutable_bytes();
    const mutable_bytes results_in = is_last ? mutable_bytes() : output;
    reduction unscaled = plan_.how;
    unscaled.rule = {.op = unscaled.rule.op};

    const std::size_t steps = divide_up(array.longest * wide_, size) + 2 * members - 3;
    for (std::size_t step = 0; step < steps; ++step) {
      const const_bytes sent = is_last ? const_bytes() : message_at(input, size, step, self);
      const const_bytes term = self == 0 ? const_bytes() : message_at(input, size, step + 1, self);
      group_.start_shift(1, {self == 0 ? sent.data() : partial, sent.size()},
                         {incoming, term.size()}, size);
      group_.start_shift(1, message_at(results_out, narrowed, step, first_result),
                         message_at(results_in, narrowed, step + 1, first_result), narrowed);
      group_.finish();
      const std::array<const std::byte*, 2> terms{incoming, term.data()};
      if (!term.empty() && is_last) {
        std::byte* const result = message_at(output, narrowed, step + 1, self).data();
        reduce_to_result(terms, result, term.size() / wide_, partial);
      } else if (!term.empty()) {
        work_.reduce(unscaled, terms, partial, term.size() / wide_);
      }
      group_.finish();
    }
  }

  rank_group& group_;
  workspace& work_;
  network_reduction plan_;
  std::size_t wide_ = 0;    // The size of an element of an input.
  std::size_t narrow_ = 0;  // The size of an element of an output.
};

}  // namespace hvcore::detail
