// Defines what <hvcore/training/parameters.hpp> declares.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <hvcore/detail/kernels/cpu/overlap.hpp>
#include <hvcore/detail/support/record.hpp>
#include <hvcore/training/parameters.hpp>

namespace hvcore::detail {

HVCORE_INLINE void reject_parameter(const parameter& which, text_pieces why) {
  raise<usage_error>({"the parameter ", in_quotes(which.name), " ", concat(why)});
}

HVCORE_INLINE void check_trainable(const parameter& which, bool gradients_are_on_device,
                                   bool is_sharded) {
  const any_view& value = which.value;
  if (!is_floating(value.element().type)) {
    reject_parameter(which, {"holds ", to_string(value.element()), ", and is not frozen"});
  }
  if (value.on_device() != gradients_are_on_device) {
    reject_parameter(which, {"is in ", space_name(value.on_device()), ", but the gradients are in ",
                             space_name(gradients_are_on_device)});
  }
  if (is_sharded && !value.is_contiguous()) {
    reject_parameter(which, {"is not contiguous, so it cannot be sharded"});
  }
}

/// Throws usage_error if a parameter starts inside the previous one that is not frozen. A strided
/// parameter is exempt, since another may lie in its gaps. `by_address` holds the originals.
inline void check_no_overlap(std::span<const parameter> all,
                             const std::map<const void*, std::size_t>& by_address) {
  const parameter* before = nullptr;
  for (const auto& [address, index] : by_address) {
    if (before != nullptr && before->value.is_contiguous() &&
        std::less<>()(address,
                      static_cast<std::byte*>(before->value.data()) + before->value.size_bytes())) {
      reject_parameter(all[index], {"overlaps ", in_quotes(before->name)});
    }
    before = all[index].frozen ? before : &all[index];
  }
}

HVCORE_INLINE std::vector<std::size_t> find_originals(std::span<const parameter> all) {
  std::set<std::string_view> names;
  std::map<const void*, std::size_t> by_address;
  std::vector<std::size_t> originals;
  for (const parameter& each : all) {
    if (!names.insert(each.name).second) {
      reject_parameter(each, {"is listed twice"});
    }
    const std::size_t own = originals.size();
    originals.push_back(
        each.value.empty() ? own : by_address.try_emplace(each.value.data(), own).first->second);
    const parameter& original = all[originals.back()];
    if (each.value.extents() != original.value.extents() ||
        each.value.element() != original.value.element() || each.frozen != original.frozen ||
        !same_strides(*raw_view_of(each.value).where, *raw_view_of(original.value).where)) {
      reject_parameter(each,
                       {"lies where ", in_quotes(original.name), " does, but differs from it"});
    }
  }
  check_no_overlap(all, by_address);
  return originals;
}

HVCORE_OUT_OF_LINE std::vector<std::string> describe_parameters(
    std::span<const parameter> all, std::span<const std::size_t> originals) {
  std::vector<std::string> lines(all.size());
  for (std::size_t index = 0; index < all.size(); ++index) {
    const parameter& each = all[index];
    append(lines[index], {in_quotes(each.name), " (", to_string(each.value.element()), " ",
                          shape_text(each.value.extents()), each.frozen ? ", frozen" : ""});
    if (originals[index] != index) {
      append(lines[index], {", shared with ", in_quotes(all[originals[index]].name)});
    }
    lines[index] += ')';
  }
  return lines;
}

HVCORE_INLINE std::string find_difference(std::string_view name, std::string_view record_of_rank_0,
                                          int rank, std::span<const std::string> lines) {
  constexpr std::string_view past_the_end = "nothing more";
  record_reader theirs(record_of_rank_0);
  for (std::size_t index = 0; index < lines.size() || !theirs.empty(); ++index) {
    const std::string_view wanted = theirs.empty() ? past_the_end : theirs.read_text();
    const std::string_view found =
        index < lines.size() ? std::string_view(lines[index]) : past_the_end;
    if (found != wanted) {
      return concat({"ranks disagree about ", in_quotes(name), ": where rank 0 has ", wanted,
                     ", rank ", rank, " has ", found});
    }
  }
  return {};
}

}  // namespace hvcore::detail
