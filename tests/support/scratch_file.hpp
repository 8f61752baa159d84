// Gives a test a temporary file or directory.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <string>

namespace test {

/// Names a path in the temporary directory that no other process uses. The destructor removes
/// whatever is at that path.
class scratch_file {
 public:
  explicit scratch_file(const std::string& name)
      : path_(std::filesystem::temp_directory_path() /
              ("hvcore-" + std::to_string(::getpid()) + "-" + name)) {}

  scratch_file(const scratch_file&) = delete;
  scratch_file& operator=(const scratch_file&) = delete;

  ~scratch_file() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace test
