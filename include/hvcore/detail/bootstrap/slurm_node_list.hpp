// Expands the compressed lists of host names that Slurm puts in the environment.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include <hvcore/error.hpp>

namespace hvcore::detail::slurm {

/// Reads a list such as "gpu[07-09,12]-ib,rack[1-2]n[0-3],login1".
class node_list {
 public:
  /// Returns the first `most` hosts of `list`, in order. Throws usage_error if it is malformed.
  static std::vector<std::string> expand(std::string_view list, std::size_t most) {
    node_list reader(list, most);
    std::vector<std::string> hosts;
    while (!reader.rest_.empty() && hosts.size() < most) {
      for (std::string& host : reader.read_entry()) {
        if (!host.empty() && hosts.size() < most) {
          hosts.push_back(std::move(host));
        }
      }
    }
    return hosts;
  }

 private:
  /// This is the limit of DNS. It also bounds the work that one entry can cause.
  static constexpr std::size_t longest_name = 253;

  node_list(std::string_view list, std::size_t most) : list_(list), rest_(list), most_(most) {}

  /// Reads up to the next comma outside brackets, and returns the hosts that this text stands for.
  std::vector<std::string> read_entry() {
    std::vector<std::string> names{""};
    while (!rest_.empty() && !skip(',')) {
      const std::vector<std::string> endings = skip('[') ? read_ranges() : read_letters();
      std::vector<std::string> longer;
      for (const std::string& name : names) {
        for (std::size_t index = 0; index < endings.size() && longer.size() < most_; ++index) {
          longer.push_back(name + endings[index]);
          require(longer.back().size() <= longest_name);
        }
      }
      names = std::move(longer);
    }
    return names;
  }

  std::vector<std::string> read_letters() {
    const std::string_view letters = rest_.substr(0, rest_.find_first_of(",[]"));
    require(!letters.empty());
    rest_.remove_prefix(letters.size());
    return {std::string(letters)};
  }

  /// Reads a text such as "07-09,12]". The first number of a range gives the width of all.
  std::vector<std::string> read_ranges() {
    std::vector<std::string> numbers;
    do {
      const std::size_t before = rest_.size();
      const std::size_t first = read_number();
      const std::size_t width = before - rest_.size();
      const std::size_t last = skip('-') ? read_number() : first;
      require(first <= last && width <= longest_name);
      for (std::size_t number = first; number <= last && numbers.size() < most_; ++number) {
        const std::string digits = std::to_string(number);
        numbers.push_back(std::string(width - std::min(width, digits.size()), '0') + digits);
      }
    } while (skip(','));
    require(skip(']'));
    return numbers;
  }

  unsigned read_number() {
    unsigned number = 0;
    const auto [end, problem] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number);
    require(problem == std::errc());
    rest_.remove_prefix(static_cast<std::size_t>(end - rest_.data()));
    return number;
  }

  bool skip(char wanted) {
    const bool is_next = rest_.starts_with(wanted);
    rest_.remove_prefix(is_next ? 1 : 0);
    return is_next;
  }

  void require(bool holds) const {
    if (!holds) {
      raise<usage_error>({"Slurm's list of nodes is ", in_quotes(list_),
                          "; expected one such as gpu[07-09,12],login1. Set HVCORE_ADDRESS."});
    }
  }

  std::string_view list_;
  std::string_view rest_;
  std::size_t most_;
};

}  // namespace hvcore::detail::slurm
