// The set-up calls. They are negotiated like any other call, but carry no tensors. Once such a call
// is matched, the holder of the progress token performs its action, at the same point on all ranks.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <hvcore/detail/engine/collectives/context.hpp>
#include <hvcore/detail/engine/diagnostics/timeline_start.hpp>
#include <hvcore/detail/engine/engine.hpp>
#include <hvcore/detail/engine/membership.hpp>
#include <hvcore/detail/os/library.hpp>
#include <hvcore/detail/transport/all_or_none.hpp>
#include <hvcore/detail/transport/gathered_records.hpp>

namespace hvcore::detail::setup {

/// `details` has the properties that must be equal on all ranks; see write_property().
[[gnu::cold]] inline void run(engine& self, collective kind, std::string_view name,
                              std::string_view details, setup_action action,
                              std::string_view validation_error = {}) {
  self.run({.header = {.kind = kind},
            .name = name,
            .details = details,
            .validation_error = validation_error,
            .action = &action});
}

/// Runs `prepare`, which builds the arguments of a call. If that throws, the call cannot be made.
[[gnu::cold]] inline void prepare_call(engine& self, collective kind, std::string_view name,
                                       function_ref<void()> prepare) try {
  prepare();
} catch (...) {
  self.fail_submission({.header = {.kind = kind}, .name = name});
}

[[gnu::cold]] inline std::shared_ptr<std::byte> make_fusion_buffer(
    engine& self, std::string_view name, std::size_t size, bool on_device,
    function_ref<shared_block()> allocate_on_host) {
  keep_loaded(&make_fusion_buffer);  // The engine may outlive the plugin that made the deleter.
  std::shared_ptr<shared_block> block;
  std::string details;
  prepare_call(self, collective::make_fusion_buffer, name, [&] {
    // NOLINTNEXTLINE(modernize-make-shared)
    block = std::shared_ptr<shared_block>(new shared_block);
    write_property(details, "size", concat({size}));
    write_property(details, "its space", space_name(on_device));
  });
  run(self, collective::make_fusion_buffer, name, details, [&](const setup_context& context) {
    all_or_none<resource_error>(*context.transfer.host.ops, [&] {
      *block = on_device ? context.transfer.gpu->allocate_shared(size) : allocate_on_host();
    });
    self.add_fusion_buffer(block, size);
  });
  return {block, block->memory.get()};
}

[[gnu::cold]] inline std::vector<int> split(
    engine& self, std::string_view name, int color, int key,
    function_ref<void(std::span<const int>)> split_backend) {
  std::vector<int> members;
  run(self, collective::split, name, {}, [&](const setup_context& context) {
    members = ranks_of_color(context.transfer, color, key);
    all_or_none<resource_error>(*context.transfer.host.ops, [&] { split_backend(members); });
  });
  return members;
}

[[gnu::cold]] inline std::vector<int> subgroup(
    engine& self, std::string_view name, std::vector<int> ranks,
    function_ref<void(std::span<const int>)> split_backend) {
  const topology& place = self.group().place;
  std::string validation_error;
  std::string details;
  prepare_call(self, collective::subgroup, name, [&] {
    ranks = sorted_ranks(ranks);
    validation_error = validate_subgroup(ranks, place.size);
    details = validation_error.empty() ? subgroup_details(ranks) : "";
  });
  if (static_cast<std::size_t>(index_of(place.rank, ranks)) == ranks.size()) {
    ranks.clear();
  }
  const auto action = [&](const setup_context& context) {
    all_or_none<resource_error>(*context.transfer.host.ops, [&] { split_backend(ranks); });
  };
  run(self, collective::subgroup, name, details, action, validation_error);
  return ranks;
}

[[gnu::cold]] inline void start_timeline(engine& self, std::string_view name,
                                         const std::string& path) {
  std::string details;
  prepare_call(self, collective::start_timeline, name,
               [&] { write_property(details, "path", in_quotes(path)); });
  run(self, collective::start_timeline, name, details, [&](const setup_context& context) {
    context.timeline.flush(true);
    start_trace(context.transfer, *self.group().origin.file, path);
  });
}

[[gnu::cold]] inline void stop_timeline(engine& self, std::string_view name) {
  run(self, collective::stop_timeline, name, {}, [&](const setup_context& context) {
    all_or_none<resource_error>(*context.transfer.host.ops, [&] {
      context.timeline.flush(true);
      self.group().origin.file->close();
    });
  });
}

[[gnu::cold]] inline void admit_replacements(engine& self) {
  const group_info& group = self.group();
  const auto action = [&](const setup_context& context) {
    // Rank 0 is always a survivor.
    const gathered_records traces(*context.transfer.host.ops, group.origin.file->identity());
    if (group.origin.is_replacement && !traces[0].empty()) {
      group.origin.file->join(traces[0], logger(group.settings.log_level, group.settings.log));
    }
  };
  run(self, collective::admit_replacements, "hvcore.admit_replacements", {}, action);
}

}  // namespace hvcore::detail::setup
