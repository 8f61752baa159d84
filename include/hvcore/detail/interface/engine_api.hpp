// All that the typed API needs of the engine. These declarations are the boundary of separate
// compilation: detail/impl/engine.hpp defines them, and class engine has the full contracts.
//
// They are functions and not a virtual interface, so that a header-only program compiles only those
// that it calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/config.hpp>
#include <hvcore/detail/interface/call.hpp>
#include <hvcore/detail/interface/completion_listener.hpp>
#include <hvcore/detail/interface/group_info.hpp>
#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/detail/transport/transport.hpp>
#include <hvcore/statistics.hpp>

namespace hvcore::detail {

class engine;
struct operation;

/// Lets the tests reach a communicator's engine. They define it.
struct test_access;

/// Does the same for the C interface and for Python.
struct binding_access;

namespace engine_api {

// ---- Life cycle ----

std::shared_ptr<engine> connect(std::unique_ptr<transport> backend, const config& settings,
                                group_origin origin);
void shut_down(engine& self, std::string_view reason) noexcept;
void end_for_recovery(engine& self);

// ---- Queries ----

const group_info& group(const engine& self);
statistics stats(const engine& self);
std::uint64_t fast_path_calls(const engine& self);
std::size_t next_serial_number(engine& self);

/// Returns the origin of a communicator that consists of the ranks `members` of this one. It is
/// either a subgroup or the result of a recovery.
group_origin origin_of_child(const engine& self, std::vector<int> members, bool is_subgroup);

// ---- Calls and requests ----

void run(engine& self, const call& request);
operation& start(engine& self, const call& request);
operation* start_blocking(engine& self, const call& request, seconds limit);
void notify(engine& self, operation* op, completion_listener& listener);
[[noreturn]] void fail_submission(engine& self, const call& request);
std::unique_ptr<failure> wait(engine& self, operation& op, ticket& last_batch);
bool test(engine& self, operation& op);
bool wait_for(engine& self, operation* op, ticket last_batch, seconds limit);
bool wait_until_queued(engine& self, operation& op, seconds limit);
void drop(engine& self, operation& op) noexcept;

// ---- Work that a finished call has left on the GPU ----

void wait_for_gpu(engine& self, ticket last_batch, const cuda_stream* consumer);
bool test_gpu(engine& self, ticket last_batch);

// ---- Set-up calls ----

/// `allocate_on_host` is used unless the buffer is `on_device`.
std::shared_ptr<std::byte> make_fusion_buffer(engine& self, std::string_view name, std::size_t size,
                                              bool on_device,
                                              function_ref<shared_block()> allocate_on_host);

/// Splits the backend, given the members of this rank's group in their new order.
using backend_splitter = function_ref<void(std::span<const int>)>;

/// These return the members of this rank's new group, or nothing if the rank is in none.
std::vector<int> split(engine& self, std::string_view name, int color, int key,
                       backend_splitter split_backend);
std::vector<int> subgroup(engine& self, std::string_view name, std::vector<int> ranks,
                          backend_splitter split_backend);

void start_timeline(engine& self, std::string_view name, const std::string& path);
void stop_timeline(engine& self, std::string_view name);

/// The first call of a communicator that has replacements or newcomers. The old ranks make it once
/// they have agreed to keep the communicator. It also adds the new ranks to any open timeline.
void admit_replacements(engine& self);

}  // namespace engine_api
}  // namespace hvcore::detail

#if !defined(HVCORE_SEPARATE_COMPILATION)
#include <hvcore/detail/impl/engine.hpp>
#endif
