// A model's parameters, and the check that all ranks have the same.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <hvcore/communicator.hpp>
#include <hvcore/training/objections.hpp>

namespace hvcore {

struct parameter {
  std::string name;
  any_view value;       ///< Parameters with the same elements are shared, and have one gradient.
  bool frozen = false;  ///< It has no gradient.
};

namespace detail {

[[noreturn]] inline void refuse_parameter(const parameter& which, text_pieces why) {
  raise<usage_error>({"the parameter ", in_quotes(which.name), " ", concat(why)});
}

inline void check_apart(std::span<const parameter> all,
                        const std::map<const void*, std::size_t>& by_address) {
  const parameter* before = nullptr;
  for (const auto& [address, index] : by_address) {
    if (before != nullptr && before->value.is_contiguous() &&
        std::less<>()(address,
                      static_cast<std::byte*>(before->value.data()) + before->value.size_bytes())) {
      refuse_parameter(all[index], {"overlaps ", in_quotes(before->name)});
    }
    before = all[index].frozen ? before : &all[index];
  }
}

/// For each parameter, the first that it is shared with, or itself. Throws if two have one name.
inline std::vector<std::size_t> find_originals(std::span<const parameter> all) {
  std::set<std::string_view> names;
  std::map<const void*, std::size_t> by_address;
  std::vector<std::size_t> originals;
  for (const parameter& each : all) {
    if (!names.insert(each.name).second) {
      refuse_parameter(each, {"is listed twice"});
    }
    const std::size_t own = originals.size();
    originals.push_back(
        each.value.empty() ? own : by_address.try_emplace(each.value.data(), own).first->second);
    const parameter& original = all[originals.back()];
    if (each.value.extents() != original.value.extents() ||
        each.value.element() != original.value.element() || each.frozen != original.frozen ||
        !same_strides(*raw_view_of(each.value).where, *raw_view_of(original.value).where)) {
      refuse_parameter(each,
                       {"lies where ", in_quotes(original.name), " does, but differs from it"});
    }
  }
  check_apart(all, by_address);
  return originals;
}

inline std::string describe(const parameter& which, const parameter& original) {
  return concat(
             {in_quotes(which.name), " (", to_string(which.value.element()), " ",
              shape_text(which.value.extents()), which.frozen ? ", frozen" : "",
              &which != &original ? concat({", shared with ", in_quotes(original.name)}) : text(),
              ")"})
      .str();
}

/// Collective. Throws mismatch_error on all ranks unless their `lines` are the same. Calls with
/// different names would only wait for each other.
template <class Backend>
void check_all_have(communicator<Backend>& comm, const std::string& name,
                    std::span<const std::string> lines) {
  text own;
  for (const std::string& line : lines) {
    write_text(own, line);
  }
  const std::string first = comm.broadcast_bytes(own.str(), {.name = name});
  record_reader theirs(first);
  text difference;
  for (std::size_t index = 0; difference.empty() && (index < lines.size() || !theirs.empty());
       ++index) {
    const std::string_view wanted = theirs.empty() ? "nothing more" : theirs.read_text();
    const std::string_view found =
        index < lines.size() ? std::string_view(lines[index]) : "nothing more";
    if (found != wanted) {
      difference = concat({"ranks disagree about ", in_quotes(name), ": where rank 0 has ", wanted,
                           ", rank ", comm.rank(), " has ", found});
    }
  }
  raise_first_objection<mismatch_error>(comm, name + " compared", difference.str());
}

}  // namespace detail

/// Gives every rank the root's values. Throws mismatch_error if the ranks' lists differ.
template <class Backend>
void broadcast_parameters(communicator<Backend>& comm, std::span<const parameter> all,
                          const broadcast_options& options = {}) {
  const std::string name = options.name.empty() ? "parameters" : std::string(options.name.view());
  const std::vector<std::size_t> originals = detail::find_originals(all);
  std::vector<std::string> lines(all.size());
  for (std::size_t index = 0; index < all.size(); ++index) {
    lines[index] = detail::describe(all[index], all[originals[index]]);
  }
  detail::check_all_have(comm, name, lines);
  std::vector<request> requests;
  for (std::size_t index = 0; index < all.size(); ++index) {
    if (originals[index] == index) {
      requests.push_back(comm.broadcast_async(
          all[index].value,
          {.name = name + "/" + all[index].name, .root = options.root, .stream = options.stream}));
    }
  }
  wait_all(requests);
}

}  // namespace hvcore
