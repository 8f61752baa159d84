#pragma once

#include <unistd.h>

#include <filesystem>
#include <string>

namespace test {

/// A path of its own in the temporary directory. Whatever is there goes with this object.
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
