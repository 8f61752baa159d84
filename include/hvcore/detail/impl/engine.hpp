// Defines what <hvcore/detail/interface/engine_api.hpp> declares.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/detail/engine/engine.hpp>
#include <hvcore/detail/engine/messages/protocol.hpp>
#include <hvcore/detail/engine/setup.hpp>
#include <hvcore/detail/impl/algorithms.hpp>
#include <hvcore/detail/interface/engine_api.hpp>

namespace hvcore::detail {

HVCORE_INLINE messenger* make_messenger(const messenger_context& context) {
  return new messages::protocol(context);
}

}  // namespace hvcore::detail

namespace hvcore::detail::engine_api {

HVCORE_OUT_OF_LINE std::shared_ptr<engine> connect(std::unique_ptr<transport> backend,
                                                   const config& settings, group_origin origin) {
  return engine::connect(std::move(backend), settings, std::move(origin));
}

HVCORE_OUT_OF_LINE void shut_down(engine& self, std::string_view reason) noexcept {
  self.shut_down(reason);
}

HVCORE_OUT_OF_LINE void end_for_recovery(engine& self) {
  self.end_for_recovery();
}

HVCORE_INLINE const group_info& group(const engine& self) {
  return self.group();
}

HVCORE_INLINE statistics stats(const engine& self) {
  return self.totals().read();
}

HVCORE_INLINE std::uint64_t fast_path_calls(const engine& self) {
  return self.totals().fast_path_calls.get();
}

HVCORE_INLINE std::size_t next_serial_number(engine& self) {
  return self.next_serial_number();
}

HVCORE_INLINE group_origin origin_of_child(const engine& self, std::vector<int> members,
                                           bool is_subgroup) {
  const group_origin& parent = self.group().origin;
  group_origin child{.file = parent.file, .parent_ranks = std::move(members)};
  for (const int member : child.parent_ranks) {
    child.root_ranks.push_back(parent.root_rank(member));
    if (!parent.world_ranks.empty()) {
      child.world_ranks.push_back(parent.world_ranks[static_cast<std::size_t>(member)]);
    } else if (is_subgroup) {
      child.world_ranks.push_back(member);
    }
  }
  return child;
}

HVCORE_INLINE void run(engine& self, const call& request) {
  self.run(request);
}

HVCORE_INLINE operation& start(engine& self, const call& request) {
  return self.start(request);
}

HVCORE_INLINE operation* start_blocking(engine& self, const call& request, seconds limit) {
  return self.start_blocking(request, limit);
}

HVCORE_INLINE void notify(engine& self, operation* op, completion_listener& listener) {
  self.notify(op, listener);
}

HVCORE_INLINE void fail_submission(engine& self, const call& request) {
  self.fail_submission(request);
}

HVCORE_INLINE std::unique_ptr<failure> wait(engine& self, operation& op, ticket& last_batch) {
  return self.wait(op, last_batch);
}

HVCORE_INLINE bool test(engine& self, operation& op) {
  return self.test(op);
}

HVCORE_INLINE bool wait_for(engine& self, operation* op, ticket last_batch, seconds limit) {
  return self.wait_for(op, last_batch, limit);
}

HVCORE_INLINE bool wait_until_queued(engine& self, operation& op, seconds limit) {
  return self.wait_until_queued(op, limit);
}

HVCORE_INLINE void drop(engine& self, operation& op) noexcept {
  self.drop(op);
}

HVCORE_OUT_OF_LINE void wait_for_gpu(engine& self, ticket last_batch, const cuda_stream* consumer) {
  self.wait_for_gpu(last_batch, consumer);
}

HVCORE_OUT_OF_LINE bool test_gpu(engine& self, ticket last_batch) {
  return self.test_gpu(last_batch);
}

HVCORE_OUT_OF_LINE std::shared_ptr<std::byte> make_fusion_buffer(
    engine& self, std::string_view name, std::size_t size, bool on_device,
    function_ref<shared_block()> allocate_on_host) {
  return setup::make_fusion_buffer(self, name, size, on_device, allocate_on_host);
}

HVCORE_OUT_OF_LINE std::vector<int> split(engine& self, std::string_view name, int color, int key,
                                          backend_splitter split_backend) {
  return setup::split(self, name, color, key, split_backend);
}

HVCORE_OUT_OF_LINE std::vector<int> subgroup(engine& self, std::string_view name,
                                             std::vector<int> ranks,
                                             backend_splitter split_backend) {
  return setup::subgroup(self, name, std::move(ranks), split_backend);
}

HVCORE_OUT_OF_LINE void start_timeline(engine& self, std::string_view name,
                                       const std::string& path) {
  setup::start_timeline(self, name, path);
}

HVCORE_OUT_OF_LINE void stop_timeline(engine& self, std::string_view name) {
  setup::stop_timeline(self, name);
}

HVCORE_OUT_OF_LINE void admit_replacements(engine& self) {
  setup::admit_replacements(self);
}

}  // namespace hvcore::detail::engine_api
