// Writes commits (checkpoints) to a directory, and reads them back. docs/elastic.md describes the
// file format, which every later release must be able to read.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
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

#include <hvcore/detail/os/memory.hpp>
#include <hvcore/detail/os/process.hpp>
#include <hvcore/detail/support/crc32.hpp>
#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/detail/training/commit.hpp>

namespace hvcore::detail {

/// The commit files in one directory. Every failure of the file system throws resource_error.
class commit_store {
  using path = std::filesystem::path;

 public:
  explicit commit_store(path directory) : directory_(std::move(directory)) {}

  /// Creates the directory and checks that it is writable, so that a job that could never write a
  /// commit fails at its start.
  void prepare() const try {
    std::filesystem::create_directories(directory_);
    if (::access(directory_.c_str(), W_OK) != 0) {
      throw_errno();
    }
  } catch (const std::filesystem::filesystem_error& problem) {
    raise_for("write", problem.code());
  }

  /// Writes a commit atomically: to a temporary file, the draft, which is then renamed. Only after
  /// that does it remove all but the newest `keep` commits.
  void write(const commit& newest, std::size_t keep) const try {
    std::filesystem::create_directories(directory_);
    const path target = directory_ / concat({prefix, newest.number, suffix});
    const path draft = target.string() + concat({".", random_token(), draft_suffix});
    try {
      write_draft(draft, newest);
      std::filesystem::rename(draft, target);
    } catch (...) {
      std::error_code ignored;
      std::filesystem::remove(draft, ignored);
      throw;
    }
    // A failure is ignored, because some file systems cannot sync a directory.
    ::fsync(open(directory_, O_RDONLY).get());
    prune(newest.number, keep);
  } catch (const std::filesystem::filesystem_error& problem) {
    raise_for("write", problem.code());
  }

  /// Returns the newest intact commit, or nothing if the directory holds no commit. Each newer file
  /// that is damaged is passed to `report` and renamed. Throws resource_error if all are damaged.
  [[nodiscard]] std::optional<commit> read(function_ref<void(std::string_view)> report) const try {
    std::optional<commit> newest;
    std::vector<path> damaged;
    for (const auto& [number, file] : list()) {
      if (newest && number <= newest->number) {
        break;
      }
      std::optional<commit> found = parse(file);
      if (!found) {
        damaged.push_back(file);
        continue;
      }
      // A file that somebody has renamed would otherwise hide all later commits.
      if (found->number != number) {
        report(concat({"the file ", in_quotes(file.string()), " holds commit ", found->number,
                       ", and counts as that one"}));
      }
      if (!newest || found->number > newest->number) {
        newest = std::move(found);
      }
    }
    for (const path& each : damaged) {
      if (!newest) {
        raise<resource_error>({"every commit in ", in_quotes(directory_.string()),
                               " is damaged; move them away to start afresh"});
      }
      report(concat({"the commit ", in_quotes(each.string()), " is damaged, and now ends in ",
                     ".damaged; resuming from commit ", newest->number}));
      std::filesystem::rename(each, each.string() + ".damaged");
    }
    return newest;
  } catch (const std::filesystem::filesystem_error& problem) {
    raise_for("read", problem.code());
  }

 private:
  static constexpr std::string_view prefix = "commit-";
  static constexpr std::string_view suffix = ".hvc";
  static constexpr std::string_view draft_suffix = ".draft";

  /// The start of a commit file. The entries follow it, and then a CRC-32 of everything before.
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
    if (start.size() + newest.entries.size() + sizeof(checksum) > file_size_limit()) {
      errno = EFBIG;
      throw_errno();
    }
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

  /// A file that is too large may be damaged, or may only need a larger machine. It is left alone.
  static std::string room_for(const path& file) {
    const std::size_t size = std::filesystem::file_size(file);
    try {
      check_fits_in_memory(1, size);
      check_fits_in_control_group(control_groups(), size);
      return std::string(size, '\0');
    } catch (const std::exception&) {
      raise<resource_error>({"there is no memory for the ", size, " bytes of the commit ",
                             in_quotes(file.string()), "; if it is damaged, move it away"});
    }
  }

  /// Returns the commit in a file, or nothing if the file is damaged.
  static std::optional<commit> parse(const path& file) {
    std::string bytes = room_for(file);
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

  /// Splits the name of a commit file or a draft into its number and the text after that. For any
  /// other file, the text is empty.
  static std::pair<std::uint64_t, std::string> split_name(const path& file) {
    const std::string name = file.filename().string();
    std::uint64_t number = 0;
    const char* const digits = name.data() + std::min(prefix.size(), name.size());
    const char* const end = std::from_chars(digits, name.data() + name.size(), number).ptr;
    return {number, name.starts_with(prefix) && end != digits ? end : ""};
  }

  /// Returns the commit files by their numbers, newest first.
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

  /// Removes old commits, and the old drafts of writers that were killed. Files that are newer than
  /// `newest` stay: the other ranks may have gone on without this one and written them.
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
