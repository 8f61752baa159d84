#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/spaces/spread.hpp>
#include <hvcore/support/lean_vector.hpp>

namespace hvcore::detail {

/// Of an allgather.
inline std::size_t largest_block(std::span<const std::size_t> offsets) {
  std::size_t largest = 0;
  for (std::size_t rank = 1; rank < offsets.size(); ++rank) {
    largest = std::max(largest, offsets[rank] - offsets[rank - 1]);
  }
  return largest;
}

/// The data collectives on the memory of one space. <hvcore/backend.hpp> has the contracts. Any
/// movement can be built from alltoall here; the engine builds the reductions that a link lacks.
class data_link {
 public:
  explicit data_link(const topology& place = {}) : place_(place) {}
  data_link(const data_link&) = delete;
  data_link& operator=(const data_link&) = delete;
  virtual ~data_link() = default;

  virtual void alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives,
                        std::size_t largest) = 0;

  virtual void start_alltoall(std::span<const const_bytes> sends,
                              std::span<const mutable_bytes> receives, std::size_t largest) {
    alltoall(sends, receives, largest);
  }

  virtual void finish_alltoall() {}

  virtual void broadcast(mutable_bytes data, int root) = 0;
  virtual void allgather(const_bytes input, std::byte* output,
                         std::span<const std::size_t> offsets) = 0;

  /// The reductions are called only where the query before them says yes.
  [[nodiscard]] virtual bool reduces_segments() const { return false; }
  virtual void allreduce(const reduction& /*how*/, std::span<const segment> /*segments*/) {}
  virtual void reducescatter(const reduction& /*how*/, std::span<const const_bytes> /*shards*/,
                             std::byte* /*output*/) {}

  virtual bool reduces_array(element_type /*type*/, reduce_op /*op*/) { return false; }
  virtual void reduce_array(const std::byte* /*input*/, std::byte* /*output*/,
                            std::size_t /*count*/, element_type /*type*/, reduce_op /*op*/,
                            int /*root*/) {}

  /// Every rank's `own`, for a link on host memory.
  template <class T>
  std::vector<T> gather(const T& own) {
    std::vector<T> all(ranks());
    std::vector<std::size_t> offsets(ranks() + 1);
    for (std::size_t rank = 0; rank <= ranks(); ++rank) {
      offsets[rank] = rank * sizeof(T);
    }
    allgather(bytes_of(own), reinterpret_cast<std::byte*>(all.data()), offsets);
    return all;
  }

 protected:
  void broadcast_by_alltoall(mutable_bytes data, int root) {
    const auto swap = [&](auto send_to, auto receive_from, std::size_t largest) {
      sends_.clear();
      receives_.clear();
      for (std::size_t rank = 0; rank < ranks(); ++rank) {
        sends_.push_back(send_to(rank));
        receives_.push_back(receive_from(rank));
      }
      alltoall(sends_, receives_, largest);
    };
    spread(data, {ranks(), self(), static_cast<std::size_t>(root), data.size()}, swap);
  }

  void allgather_by_alltoall(const_bytes input, std::byte* output,
                             std::span<const std::size_t> offsets) {
    sends_.assign(ranks(), input);
    receives_.clear();
    for (std::size_t rank = 0; rank < ranks(); ++rank) {
      receives_.push_back({output + offsets[rank], offsets[rank + 1] - offsets[rank]});
    }
    alltoall(sends_, receives_, largest_block(offsets));
  }

  [[nodiscard]] const topology& place() const { return place_; }
  [[nodiscard]] std::size_t ranks() const { return static_cast<std::size_t>(place_.size); }
  [[nodiscard]] std::size_t self() const { return static_cast<std::size_t>(place_.rank); }
  void set_place(const topology& place) { place_ = place; }

 private:
  topology place_;
  lean_vector<const_bytes> sends_;
  lean_vector<mutable_bytes> receives_;
};

}  // namespace hvcore::detail
