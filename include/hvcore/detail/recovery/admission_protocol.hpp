// The conversation between a newcomer (admission_client.hpp) and rank 0 of a running job
// (admission_server.hpp). It starts as the TCP rendezvous does. The steps:
// 1. hello: the newcomer connects, and shows the job's secret.
// 2. welcome: rank 0 confirms that it is the right job, and identifies itself by a random number.
// 3. application: the newcomer describes its backend, its settings and its model. If they are not
//    those of the job, rank 0 answers `failed`.
// 4. heartbeat: rank 0 answers the application and each later heartbeat with one. So rank 0 does
//    not hold up the job for a newcomer that has stalled, and a newcomer notices a rank 0 that has
//    stopped.
// 5. invitation, at a commit, or else `finished`.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>

#include <hvcore/detail/bootstrap/star_rendezvous.hpp>
#include <hvcore/detail/support/hash.hpp>
#include <hvcore/detail/support/record.hpp>

namespace hvcore::detail::growth {

inline constexpr bootstrap::message_tag application_step{'a'};
inline constexpr bootstrap::message_tag heartbeat_step{'b'};
inline constexpr bootstrap::message_tag invitation_step{'i'};
inline constexpr bootstrap::message_tag finished_step{'e'};

inline constexpr std::chrono::milliseconds heartbeat_interval{200};

/// Rank 0 invites only the newcomers from which it has heard within this time.
inline constexpr std::chrono::seconds newcomer_silence_limit{1};

/// A newcomer searches again if it has not heard from rank 0 for this long.
inline constexpr std::chrono::seconds root_silence_limit{3};

/// Returns the name from which the ports of rank 0 and the key of a hello are derived.
inline std::string service_name(std::string_view job) {
  return concat({job, "/newcomers"});
}

struct application {
  /// A description is cut to this length, so that it fits in a record.
  static constexpr std::size_t longest_description = std::size_t{512} << 10;

  /// How many admissions of this newcomer have failed.
  int failures = 0;

  /// The hash of the whole description.
  std::uint64_t digest = 0;

  /// Lines of text that must be the same for the newcomer and the job.
  std::string_view description{};

  static application of(std::string_view description, int failures) {
    return {failures, hasher().add(description).value(),
            description.substr(0, longest_description)};
  }

  [[nodiscard]] std::string record() const {
    std::string record;
    write_value(record, failures);
    write_value(record, digest);
    write_text(record, description);
    return record;
  }

  /// The result refers to `record`.
  static application read(std::string_view record) {
    record_reader fields(record);
    return {fields.read_value<int>(), fields.read_value<std::uint64_t>(), fields.read_text()};
  }
};

/// Removes from `text` all up to the first `separator` and that too. Returns what came before it.
inline std::string_view take_field(std::string_view& text, char separator) {
  const std::string_view field = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(field.size() + 1, text.size()));
  return field;
}

/// Returns the lines of `text` that `other` does not have.
inline std::set<std::string_view> lines_only_in(std::string_view text, std::string_view other) {
  std::set<std::string_view> lines;
  while (!text.empty()) {
    lines.insert(take_field(text, '\n'));
  }
  while (!other.empty()) {
    lines.erase(take_field(other, '\n'));
  }
  return lines;
}

/// Returns how a newcomer differs from the job, or an empty string if it does not.
inline std::string find_difference(application newcomer, application job) {
  if (newcomer.digest == job.digest) {
    return {};
  }
  const auto given = lines_only_in(newcomer.description, job.description);
  const auto wanted = lines_only_in(job.description, newcomer.description);
  if (!given.empty()) {
    const std::string_view line = *given.begin();
    const std::string_view label = line.substr(0, line.rfind(':') + 1);
    if (const auto match = wanted.lower_bound(label);
        match != wanted.end() && match->starts_with(label)) {
      return concat({"it has ", in_quotes(line), " where the job has ", in_quotes(*match)});
    }
    return concat({"it has ", in_quotes(line), ", which the job lacks"});
  }
  if (!wanted.empty()) {
    return concat({"it lacks ", in_quotes(*wanted.begin()), ", which the job has"});
  }
  return "it has another model";
}

}  // namespace hvcore::detail::growth
