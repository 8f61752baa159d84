// Adds up the norm of the gradients over the ranks among which a model is split.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/communicator.hpp>
#include <hvcore/detail/os/process.hpp>
#include <hvcore/detail/support/floating_point.hpp>
#include <hvcore/detail/support/record.hpp>
#include <hvcore/detail/training/gradient_table.hpp>
#include <hvcore/detail/training/shared_failure.hpp>

namespace hvcore::detail {

/// How a step has ended on a set of ranks.
struct step_summary {
  double squared_norm = 0;
  std::uint32_t any_finished = 0;
  std::uint32_t any_discarded = 0;
};

/// What the ranks of one group hold, as each of them learns it from the records of all.
/// It refers to those records.
class group_contents {
 public:
  /// Returns one rank's record. `is_replicated` has an element for each parameter.
  static std::string record_of(std::uint64_t part_id, double max_norm, const gradient_table& table,
                               const std::vector<bool>& is_replicated) {
    std::string record;
    write_value(record, part_id);
    write_value(record, max_norm);
    for (const std::size_t index : table.trained()) {
      write_text(record, table.parameters()[index].name);
      write_text(record, is_replicated[index]
                             ? concat({"a replica of ", table.describe_gradient(index)})
                             : std::string(not_replicated));
    }
    return record;
  }

  /// Throws the same error on every rank of the group if the records do not fit together.
  [[gnu::cold]] explicit group_contents(std::span<const std::string> records) {
    std::set<std::uint64_t> part_ids;
    std::optional<double> max_norm_of_rank_0;
    for (std::size_t rank = 0; rank < records.size(); ++rank) {
      record_reader record(records[rank]);
      const auto part_id = record.read_value<std::uint64_t>();
      if (!part_ids.insert(part_id).second) {
        raise<usage_error>({"extend_norm() would count gradients twice: rank ", rank,
                            " of the group already shares a norm with a lower rank, through the "
                            "reducer's own communicator or an earlier group"});
      }
      joint_id_ += part_id;
      const auto max_norm = record.read_value<double>();
      max_norm_of_rank_0 = max_norm_of_rank_0.value_or(max_norm);
      if (max_norm != *max_norm_of_rank_0) {
        raise<mismatch_error>({"ranks disagree about max_norm: rank 0 of the group has ",
                               *max_norm_of_rank_0, ", and rank ", rank, " has ", max_norm});
      }
      while (!record.empty()) {
        const std::string_view name = record.read_text();
        add(name, record.read_text(), rank);
      }
    }
    for (const auto& [name, found] : by_name_) {
      if (found.description != not_replicated && found.count == 1 && records.size() > 1) {
        raise<mismatch_error>({"rank ", found.first_rank, " of the group lists ", in_quotes(name),
                               " as replicated, but no other rank trains one of that name"});
      }
    }
  }

  /// Returns an id for the parts of the model on all of the group's ranks together.
  [[nodiscard]] std::uint64_t joint_id() const { return joint_id_; }

  /// Returns for each of this rank's parameters how many ranks of the group count it in the norm.
  /// The arguments are those of which this rank made its record.
  [[nodiscard]] std::vector<std::size_t> count_copies(
      const gradient_table& table, const std::vector<bool>& is_replicated) const {
    std::vector<std::size_t> copies(table.parameters().size(), 1);
    for (const std::size_t index : table.trained()) {
      if (is_replicated[index]) {
        copies[index] = by_name_.at(table.parameters()[index].name).count;
      }
    }
    return copies;
  }

 private:
  static constexpr std::string_view not_replicated = "a parameter that is not listed as replicated";

  struct holders {
    std::string_view description;
    std::size_t first_rank = 0;
    std::size_t count = 0;
  };

  void add(std::string_view name, std::string_view description, std::size_t rank) {
    holders& found = by_name_.try_emplace(name, holders{description, rank}).first->second;
    if (description != found.description) {
      raise<mismatch_error>({"ranks disagree about ", in_quotes(name), ": rank ", found.first_rank,
                             " of the group has ", found.description, ", and rank ", rank, " has ",
                             description});
    }
    ++found.count;
  }

  std::uint64_t joint_id_ = 0;
  std::map<std::string_view, holders> by_name_;
};

/// The communicators that gradient_reducer::extend_norm() has added, such as one for tensor
/// parallelism and one for the pipeline. They may have any backend.
class model_groups {
 public:
  /// Adds `group`, and divides the norm_weight of each replicated gradient by the number of its
  /// replicas. All replicas thus enter the norm, so that a NaN in any of them is noticed.
  ///
  /// It is collective on `group`, on the earlier groups, and on `data_group`, which is the
  /// reducer's communicator. If it fails on one rank, it throws on all that these connect, and adds
  /// nothing.
  template <class DataBackend, class Backend>
  HVCORE_OUT_OF_LINE void add(communicator<DataBackend>& data_group, communicator<Backend>& group,
                              std::optional<double> max_norm, gradient_table& table,
                              std::span<const std::size_t> replicated) {
    const call_name name = group ? group.unique_name("gradient norm ") : "";
    const text_allgather in_group = text_allgather_on(group, name);
    const text_allgather in_data_group =
        text_allgather_on(data_group, data_group.unique_name("model split "));
    if (!part_id_) {
      std::uint64_t id = random_token();
      data_group.broadcast(tensor_view(&id, {}), {.name = data_group.unique_name("model part ")});
      part_id_ = id;
    }

    // The ranks of a communicator share their failures before each attempt that uses it, so that
    // all of them make that attempt or none does.
    shared_failure problem("extend_norm()");
    std::vector<bool> is_replicated;
    problem.attempt([&] { is_replicated = check_arguments(max_norm, table, replicated); });
    if (group) {
      problem.share(in_group, "the group");
    }
    std::vector<std::size_t> copies;
    std::uint64_t joint_id = 0;
    problem.attempt([&] {
      const std::vector<std::string> records = in_group(
          group_contents::record_of(*part_id_, max_norm.value_or(0), table, is_replicated));
      const group_contents contents(records);
      copies = contents.count_copies(table, is_replicated);
      joint_id = contents.joint_id();
    });
    problem.share(in_data_group, "the reducer's communicator");
    problem.attempt([&] { check_replicas_agree(in_data_group, group.size(), copies, table); });
    if (group) {
      problem.share(in_group, "the group");
    }
    for (const added_group& earlier : groups_) {
      problem.share(earlier.gather_text, "an earlier group");
    }
    problem.raise_if_known();

    if (group.size() == 1) {
      return;
    }
    const auto gather = [&group, name](const report& own, std::span<report> all) {
      group.allgather(tensor_view(&own, 1), tensor_view(all.data(), all.size()), {.name = name});
    };
    groups_.push_back(
        {gather, in_group, std::vector<report>(static_cast<std::size_t>(group.size()))});
    part_id_ = joint_id;
    for (const std::size_t index : table.trained()) {
      table.entry(index).norm_weight /= static_cast<double>(copies[index]);
    }
  }

  /// Returns the summary of the whole model, given that of this rank's part. It is collective on
  /// every group. Throws mismatch_error if the groups of two ranks cover different parts.
  step_summary combine(const step_summary& part) {
    report own{part, part_id_.value_or(0)};
    for (added_group& group : groups_) {
      group.gather(own, group.reports);
      // The terms are added in ascending order, so that every data-parallel replica of the model
      // gets the same bits, however its ranks are numbered and connected.
      std::ranges::sort(group.reports, {}, [](const report& each) {
        return magnitude_bits(each.summary.squared_norm);
      });
      own.summary.squared_norm = 0;
      for (const report& each : group.reports) {
        own.summary.squared_norm += each.summary.squared_norm;
        own.summary.any_finished |= each.summary.any_finished;
        own.summary.any_discarded |= each.summary.any_discarded;
        own.part_id = each.part_id == own.part_id ? own.part_id : conflicting_ids;
      }
    }
    if (own.part_id != part_id_.value_or(0)) {
      raise<mismatch_error>(
          {"the groups that extend_norm() was given do not form a grid, so the ranks would get "
           "different norms"});
    }
    return own.summary;
  }

 private:
  static constexpr std::uint64_t conflicting_ids = 0;

  using text_allgather = std::function<std::vector<std::string>(std::string)>;

  template <class Backend>
  static text_allgather text_allgather_on(communicator<Backend>& comm, const call_name& name) {
    return [&comm, name](std::string own) {
      return comm.allgather_bytes(std::move(own), {.name = name});
    };
  }

  /// Returns whether each parameter is replicated.
  static std::vector<bool> check_arguments(std::optional<double> max_norm,
                                           const gradient_table& table,
                                           std::span<const std::size_t> replicated) {
    if (!max_norm) {
      raise<usage_error>(
          {"extend_norm() needs max_norm; set that to infinity to get the norm without clipping"});
    }
    std::vector<bool> is_replicated(table.parameters().size());
    for (const std::size_t index : replicated) {
      is_replicated[table.original_of(index)] = true;
    }
    return is_replicated;
  }

  /// Data-parallel ranks that counted a gradient differently would clip differently, and drift
  /// apart. `copies` has the number of ranks that hold each parameter.
  static void check_replicas_agree(const text_allgather& in_data_group, int group_size,
                                   std::span<const std::size_t> copies,
                                   const gradient_table& table) {
    std::string own = concat({"a group of ", group_size, " ranks"});
    for (std::size_t index = 0; index < copies.size(); ++index) {
      if (copies[index] != 1) {
        append(own,
               {", ", copies[index], " copies of ", in_quotes(table.parameters()[index].name)});
      }
    }
    const std::vector<std::string> all = in_data_group(std::move(own));
    for (std::size_t rank = 1; rank < all.size(); ++rank) {
      if (all[rank] != all.front()) {
        raise<mismatch_error>({"the data-parallel ranks disagree about extend_norm(): rank 0 has ",
                               all.front(), ", but rank ", rank, " has ", all[rank]});
      }
    }
  }

  struct report {
    step_summary summary;
    std::uint64_t part_id = 0;
  };

  struct added_group {
    std::function<void(const report&, std::span<report>)> gather;
    text_allgather gather_text;
    std::vector<report> reports;
  };

  std::vector<added_group> groups_;

  // Identifies the part of the model that the norm covers so far. It starts as a random number that
  // the data-parallel ranks share, and each group replaces it by the sum of its ranks' ids.
  std::optional<std::uint64_t> part_id_;
};

}  // namespace hvcore::detail
