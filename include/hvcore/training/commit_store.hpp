// Commits on disk. docs/elastic.md has the format, which every later release must read.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include <hvcore/platform/process.hpp>
#include <hvcore/support/crc32.hpp>

namespace hvcore::detail {

struct commit {
  std::uint64_t number = 0;
  std::string entries;
};

/// Every failure of the file system is a resource_error.
class commit_store {
  using path = std::filesystem::path;

 public:
  explicit commit_store(path directory) : directory_(std::move(directory)) {}

  /// Makes the directory, so that a job that could never write there fails at its start.
  void prepare() const try {
    std::filesystem::create_directories(directory_);
    if (::access(directory_.c_str(), W_OK) != 0) {
      throw_errno();
    }
  } catch (const std::filesystem::filesystem_error& problem) {
    raise_for("write", problem.code());
  }

  /// The file appears whole or not at all. Only then do all but the newest `keep` go.
  void write(const commit& newest, std::size_t keep) const try {
    std::filesystem::create_directories(directory_);
    const path target = directory_ / concat({prefix, newest.number, suffix}).str();
    const path draft = target.string() + concat({".", random_token(), draft_suffix}).str();
    try {
      write_draft(draft, newest);
      std::filesystem::rename(draft, target);
    } catch (...) {
      std::error_code ignored;
      std::filesystem::remove(draft, ignored);
      throw;
    }
    ::fsync(open(directory_, O_RDONLY).get());  // Not every file system can.
    prune(newest.number, keep);
  } catch (const std::filesystem::filesystem_error& problem) {
    raise_for("write", problem.code());
  }

  /// The newest that is whole, if there is any at all. Damaged ones are reported and set aside.
  [[nodiscard]] std::optional<commit> read(
      const std::function<void(std::string_view)>& report) const try {
    std::vector<path> damaged;
    for (const auto& [number, file] : list()) {
      if (std::optional<commit> found = parse(file)) {
        for (const path& each : damaged) {
          report(concat({"the commit ", in_quotes(each.string()), " is damaged, and now ends in ",
                         ".damaged; resuming from commit ", found->number}));
          std::filesystem::rename(each, each.string() + ".damaged");
        }
        return found;
      }
      damaged.push_back(file);
    }
    if (!damaged.empty()) {
      raise<resource_error>({"every commit in ", in_quotes(directory_.string()),
                             " is damaged; move them away to start afresh"});
    }
    return std::nullopt;
  } catch (const std::filesystem::filesystem_error& problem) {
    raise_for("read", problem.code());
  }

 private:
  static constexpr std::string_view prefix = "commit-";
  static constexpr std::string_view suffix = ".hvc";
  static constexpr std::string_view draft_suffix = ".draft";

  struct header {
    std::array<char, 8> magic{'H', 'V', 'C', 'O', 'M', 'M', 'I', 'T'};
    std::uint64_t version = 1;
    std::uint64_t number = 0;
  };

  [[noreturn]] static void throw_errno() {
    throw std::filesystem::filesystem_error("", {errno, std::generic_category()});
  }

  [[noreturn]] void raise_for(const char* attempt, const std::error_code& code) const {
    raise<resource_error>({"cannot ", attempt, " a commit in ", in_quotes(directory_.string()),
                           ": ", code.message()});
  }

  static file_descriptor open(const path& file, int flags) {
    file_descriptor opened(::open(file.c_str(), flags | O_CLOEXEC, 0666));
    if (!opened) {
      throw_errno();
    }
    return opened;
  }

  static void write_draft(const path& draft, const commit& newest) {
    const header head{.number = newest.number};
    const std::string_view start = text_in(bytes_of(head));
    const std::uint32_t checksum = crc32(newest.entries, crc32(start));
    const file_descriptor file = open(draft, O_WRONLY | O_CREAT | O_EXCL);
    for (std::string_view rest :
         {start, std::string_view(newest.entries), text_in(bytes_of(checksum))}) {
      while (!rest.empty()) {
        const ssize_t size =
            retry_interrupted([&] { return ::write(file.get(), rest.data(), rest.size()); });
        if (size < 0) {
          throw_errno();
        }
        rest.remove_prefix(static_cast<std::size_t>(size));
      }
    }
    if (::fsync(file.get()) != 0) {
      throw_errno();
    }
  }

  static std::optional<commit> parse(const path& file) {
    std::string bytes(std::filesystem::file_size(file), '\0');
    if (!std::ifstream(file, std::ios::binary).read(bytes.data(), std::ssize(bytes))) {
      throw_errno();
    }
    if (bytes.size() < sizeof(header) + sizeof(std::uint32_t)) {
      return std::nullopt;
    }
    const auto head = load_unaligned<header>(bytes_in(bytes).data());
    const std::size_t checked = bytes.size() - sizeof(std::uint32_t);
    const auto checksum = load_unaligned<std::uint32_t>(&bytes_in(bytes)[checked]);
    bytes.resize(checked);
    if (head.magic != header().magic || checksum != crc32(bytes)) {
      return std::nullopt;
    }
    if (head.version != header().version) {
      raise<resource_error>({"the commit ", in_quotes(file.string()), " has format version ",
                             head.version, ", which needs a newer hvcore"});
    }
    return commit{head.number, std::move(bytes.erase(0, sizeof(header)))};
  }

  /// The number of a commit or draft, and what follows it. Nothing follows for any other file.
  static std::pair<std::uint64_t, std::string> split_name(const path& file) {
    const std::string name = file.filename().string();
    std::uint64_t number = 0;
    const char* const digits = name.data() + std::min(prefix.size(), name.size());
    const char* const end = std::from_chars(digits, name.data() + name.size(), number).ptr;
    return {number, name.starts_with(prefix) && end != digits ? end : ""};
  }

  /// Newest first.
  [[nodiscard]] std::multimap<std::uint64_t, path, std::greater<>> list() const {
    std::multimap<std::uint64_t, path, std::greater<>> files;
    if (!std::filesystem::exists(directory_)) {
      return files;
    }
    for (const path& file : std::filesystem::directory_iterator(directory_)) {
      const auto [number, rest] = split_name(file);
      if (rest == suffix) {
        files.emplace(number, file);
      }
    }
    return files;
  }

  /// Also removes the drafts of writers that were killed. Newer ones stay, since this may be a
  /// rank that has been left out and does not know it yet.
  void prune(std::uint64_t newest, std::size_t keep) const {
    std::error_code ignored;
    std::size_t kept = 0;
    for (const auto& [number, file] : list()) {
      if (number <= newest && ++kept > keep) {
        std::filesystem::remove(file, ignored);
      }
    }
    for (const path& file : std::filesystem::directory_iterator(directory_)) {
      if (const auto [number, rest] = split_name(file);
          rest.ends_with(draft_suffix) && number < newest) {
        std::filesystem::remove(file, ignored);
      }
    }
  }

  path directory_;
};

}  // namespace hvcore::detail
