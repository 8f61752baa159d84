// Reads Fashion-MNIST, a set of 70,000 grey images of clothes in ten classes. Zalando Research
// (Xiao, Rasul and Vollgraf, 2017) labelled it, and published it under the MIT licence.
#pragma once

#include <zlib.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace fashion {

inline constexpr std::size_t image_side = 28;
inline constexpr std::size_t pixels = image_side * image_side;
inline constexpr std::size_t classes = 10;

/// Reads a file in IDX format, which may be gzipped. Every error names the file.
class idx_file {
 public:
  explicit idx_file(std::filesystem::path path)
      : path_(std::move(path)), file_(::gzopen(path_.c_str(), "rb"), ::gzclose) {
    if (!file_) {
      reject("cannot be opened: " + std::generic_category().message(errno));
    }
  }

  /// Returns the bytes of all items, each of which must have the extents `item`.
  std::vector<std::uint8_t> read_items(const std::vector<std::size_t>& item) {
    constexpr std::size_t unsigned_bytes = 0x800;
    if (read_number() != unsigned_bytes + 1 + item.size()) {
      reject("is not an IDX file of " + std::string(item.empty() ? "labels" : "images"));
    }
    std::size_t size = read_number();
    for (const std::size_t extent : item) {
      if (read_number() != extent) {
        reject("does not hold images of 28 by 28 pixels");
      }
      size *= extent;
    }
    // Reading in pieces keeps a damaged header from claiming more memory than there is data.
    std::vector<std::uint8_t> bytes;
    while (bytes.size() < size) {
      const std::size_t piece = std::min<std::size_t>(size - bytes.size(), 1 << 20);
      bytes.resize(bytes.size() + piece);
      read(&bytes[bytes.size() - piece], piece);
    }
    // zlib verifies gzip's checksum only when a read reaches the end of the file.
    if (char extra = 0; ::gzread(file_.get(), &extra, 1) > 0) {
      reject("is longer than its header says");
    }
    check_stream();
    return bytes;
  }

  [[noreturn]] void reject(const std::string& problem) const {
    throw std::runtime_error(path_.string() + " " + problem);
  }

 private:
  void read(std::uint8_t* to, std::size_t size) {
    if (::gzread(file_.get(), to, static_cast<unsigned>(size)) != static_cast<int>(size)) {
      check_stream();
      reject("is cut off");
    }
  }

  void check_stream() const {
    int code = Z_OK;
    const std::string message = ::gzerror(file_.get(), &code);
    if (code != Z_OK) {
      reject(code == Z_BUF_ERROR ? "is cut off" : "cannot be read (" + message + ")");
    }
  }

  std::size_t read_number() {
    std::array<std::uint8_t, 4> digits{};
    read(digits.data(), digits.size());
    std::size_t number = 0;
    for (const std::uint8_t digit : digits) {
      number = number * 256 + digit;
    }
    return number;
  }

  std::filesystem::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

/// Opens `<stem>-<format>.gz`, or an unpacked copy of that file.
inline idx_file open_idx(const std::filesystem::path& directory, const std::string& stem,
                         const std::string& format) {
  const std::array names{stem + "-" + format + ".gz", stem + "-" + format, stem + "." + format};
  for (const std::string& name : names) {
    if (std::filesystem::is_regular_file(directory / name)) {
      return idx_file(directory / name);
    }
  }
  throw std::runtime_error((directory / names.front()).string() +
                           " is missing. Install the package dataset-fashion-mnist, or pass --data "
                           "the directory that has the four files.");
}

struct dataset {
  /// `part` is "train" or "t10k".
  dataset(const std::filesystem::path& directory, const std::string& part)
      : images(open_idx(directory, part + "-images", "idx3-ubyte")
                   .read_items({image_side, image_side})) {
    idx_file file = open_idx(directory, part + "-labels", "idx1-ubyte");
    labels = file.read_items({});
    if (labels.empty() || labels.size() * pixels != images.size()) {
      file.reject("has " + std::to_string(labels.size()) + " labels for " +
                  std::to_string(images.size() / pixels) + " images");
    }
    if (*std::max_element(labels.begin(), labels.end()) >= classes) {
      file.reject("has a label above 9");
    }
  }

  [[nodiscard]] std::size_t size() const { return labels.size(); }

  std::vector<std::uint8_t> images;
  std::vector<std::uint8_t> labels;
};

}  // namespace fashion
