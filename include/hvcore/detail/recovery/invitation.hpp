// What rank 0 tells the old ranks and the newcomers before they meet.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <hvcore/detail/support/record.hpp>

namespace hvcore::detail {

struct invitation {
  /// The receiver's rank in the larger group.
  int rank = 0;

  /// A random number that names the rendezvous.
  std::uint64_t token = 0;

  /// The number of bytes of state that rank 0 will send.
  std::uint64_t state_size = 0;

  /// The address at which a newcomer has reached rank 0. It is empty for the old ranks.
  std::string root_host{};

  /// The group_origin::root_ranks of the larger group, with one entry for each of its ranks.
  std::vector<int> root_ranks{};

  [[nodiscard]] int size() const { return static_cast<int>(root_ranks.size()); }

  [[nodiscard]] std::string record() const {
    std::string record;
    write_value(record, rank);
    write_value(record, token);
    write_value(record, state_size);
    write_text(record, root_host);
    record += text_in(bytes_of(root_ranks.data(), root_ranks.size()));
    return record;
  }

  static invitation read(std::string_view record) {
    record_reader fields(record);
    invitation found{.rank = fields.read_value<int>(),
                     .token = fields.read_value<std::uint64_t>(),
                     .state_size = fields.read_value<std::uint64_t>(),
                     .root_host = std::string(fields.read_text())};
    while (!fields.empty()) {
      found.root_ranks.push_back(fields.read_value<int>());
    }
    return found;
  }
};

}  // namespace hvcore::detail
