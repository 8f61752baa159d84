// The secret that a rank must present in order to be admitted to a rendezvous.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include <hvcore/detail/support/environment.hpp>

namespace hvcore::detail::bootstrap {

/// The value of HVCORE_SECRET, which is empty if that is not set. It is a plain password: ranks
/// send it as it is, and it must never appear in a message for people.
class job_secret {
 public:
  static constexpr std::size_t longest = 1024;

  /// Reads the environment. Throws usage_error if the secret is too long.
  [[gnu::cold]] job_secret() : text_(concat({variable("HVCORE_SECRET").value()})) {
    if (text_.size() > longest) {
      raise<usage_error>({"HVCORE_SECRET has ", text_.size(), " bytes; the limit is ", longest});
    }
  }

  [[nodiscard]] bool is_set() const { return !text_.empty(); }
  [[nodiscard]] std::string_view text() const { return text_; }

  /// Compares without stopping at the first difference, whose position the time would give away.
  [[nodiscard, gnu::cold]] bool matches(std::string_view presented) const {
    volatile unsigned difference = presented.size() == text_.size() ? 0 : 1;
    for (std::size_t at = 0; at < presented.size() && at < text_.size(); ++at) {
      difference = difference | static_cast<unsigned char>(presented[at] ^ text_[at]);
    }
    return difference == 0;
  }

  /// Returns the error for a rank whose secret differs from that of rank 0.
  [[nodiscard, gnu::cold]] static failure mismatch() {
    return make_failure(failure::category::mismatch, -1,
                        {"rank 0 did not admit this rank, because the two differ in ",
                         "HVCORE_SECRET; give all ranks of a job the same value"});
  }

 private:
  std::string text_;
};

}  // namespace hvcore::detail::bootstrap
