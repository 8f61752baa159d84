// Putting calls, and the differences between them, into words.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include <hvcore/negotiation/descriptor.hpp>
#include <hvcore/support/lean_vector.hpp>

namespace hvcore::detail {

/// "'conv1.weight'" or "unnamed call 3".
[[gnu::cold]] inline text label_of(const descriptor& call) {
  if (!call.name.empty()) {
    return in_quotes(call.name.view());
  }
  if (call.sequence == 0) {
    return text(traits_of(call.header.kind).name);
  }
  return concat({"unnamed call ", call.sequence});
}

/// "allreduce (sum) of float32 [64, 3]".
[[gnu::cold]] inline text summary_of(const descriptor& call) {
  const collective_traits& traits = traits_of(call.header.kind);
  text out(traits.name);
  if (traits.reduces) {
    out.append({" (", to_string(call.header.op), ")"});
  }
  if (call.tensors.size() == 1) {
    const tensor_signature& tensor = call.tensors.front();
    out.append({" of ", to_string(tensor.element), " ", shape_text(tensor.extents, traits.ragged)});
  } else if (!call.tensors.empty()) {
    out.append({" of ", call.tensors.size(), " tensors"});
  }
  return out;
}

/// One rank's side of a mismatch: any refusal, a summary, then properties. Up to their first
/// difference, any two ranks list the same properties.
[[gnu::cold]] inline text testimony_of(const descriptor& call) {
  const call_header& header = call.header;
  const bool refused = header.kind == collective::refused;
  text record;
  write_text(record, refused ? std::string_view(call.details) : "");
  write_text(record, summary_of(call));
  write_property(record, "name", in_quotes(call.name.view()));
  write_property(record, "collective", traits_of(header.kind).name);
  write_property(record, "number of tensors", concat({call.tensors.size()}));
  for (std::size_t i = 0; i < call.tensors.size(); ++i) {
    const text which = call.tensors.size() > 1 ? concat({" of tensor ", i}) : "";
    write_property(record, concat({"element type", which}), to_string(call.tensors[i].element));
    write_property(record, concat({"shape", which}),
                   shape_text(call.tensors[i].extents, traits_of(header.kind).ragged));
  }
  write_property(record, "space", space_name(header.on_device));
  write_property(record, "op", to_string(header.op));
  write_property(record, "prescale", concat({header.prescale}));
  write_property(record, "postscale", concat({header.postscale}));
  write_property(record, "compression", to_string(header.wire));
  write_property(record, "root", concat({header.root}));
  if (!refused) {
    record += call.details;
  }
  return record;
}

/// "A on rank 0, B on ranks 1-2", where `values[i]` belongs to `ranks[i]`. Uses up `values`.
[[gnu::cold]] inline text who_holds_what(std::span<const int> ranks,
                                         const lean_vector<std::string_view>& values) {
  constexpr int most_shown = 4;
  text out;
  int shown = 0;
  for (std::size_t first = 0; first < values.size(); ++first) {
    const std::string_view value = values[first];
    if (value.data() == nullptr) {
      continue;
    }
    if (++shown > most_shown) {
      out += ", and others";
      break;
    }
    lean_vector<int> holders;
    for (std::size_t i = first; i < values.size(); ++i) {
      if (values[i].data() != nullptr && values[i] == value) {
        holders.push_back(ranks[i]);
        values[i] = {};
      }
    }
    out.append({first == 0 ? "" : ", ", value, " on ", rank_list(holders)});
  }
  return out;
}

/// The message of a mismatch_error, from the testimony of each of `ranks`.
[[gnu::cold]] inline text explain_mismatch(std::string_view label, std::span<const int> ranks,
                                           const lean_vector<std::string_view>& testimonies) {
  lean_vector<record_reader> readers;
  for (const std::string_view testimony : testimonies) {
    readers.push_back(record_reader(testimony));
  }
  lean_vector<std::string_view> values(readers.size());
  const auto read_next_and_compare = [&] {
    bool equal = true;
    for (std::size_t i = 0; i < readers.size(); ++i) {
      values[i] = readers[i].read_text();
      equal = equal && values[i] == values.front();
    }
    return equal;
  };

  read_next_and_compare();
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (!values[i].empty()) {
      return concat({label, " was refused by rank ", ranks[i], ": ", values[i]});
    }
  }
  const text calls =
      read_next_and_compare() ? "" : concat({"; the calls are ", who_holds_what(ranks, values)});
  while (!readers.front().empty()) {
    read_next_and_compare();
    const std::string_view property = values.front();
    if (!read_next_and_compare()) {
      return concat({"ranks disagree about ", label, ": ", property, " is ",
                     who_holds_what(ranks, values), calls});
    }
  }
  return concat({"ranks disagree about ", label, calls});
}

}  // namespace hvcore::detail
