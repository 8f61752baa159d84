// Compiled against release 0.1.0, this program wrote commit-3.hvc, which lies beside it.
// usage: commit_file write|restore DIRECTORY

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include <hvcore/elastic.hpp>
#include <hvcore/training.hpp>

namespace commit_file {

struct schedule {
  double rate = 0;
  std::int64_t step = 0;

  bool operator==(const schedule&) const = default;
};

/// The state of a trainer, with an entry of each kind that can be tracked.
struct trainer {
  std::vector<float> weights = std::vector<float>(6);
  std::vector<float> empty;
  std::int32_t epochs = 0;
  schedule progress;
  std::string notes;
  hvcore::sampler batches{{.samples = 1000, .batch_size = 8, .seed = 7}};

  /// The batch that follows the saved position. A resumed job must get the same samples.
  std::vector<std::int64_t> next_batch = std::vector<std::int64_t>(8);

  void track_in(hvcore::elastic_state& state) {
    state.track("weights", hvcore::tensor_view(weights.data(), {2, 3}));
    state.track("empty", hvcore::tensor_view(empty));
    state.track("epochs", epochs);
    state.track("progress", progress);
    state.track("notes", [this] { return notes; }, [this](std::string_view text) { notes = text; });
    state.track("position", batches.position());
    state.track("next batch", hvcore::tensor_view(next_batch));
  }

  void advance(const hvcore::communicator<hvcore::shm_backend>& comm) {
    float change = 0.25F;
    for (float& weight : weights) {
      weight += change;
      change *= -2;
    }
    epochs -= 1;
    progress = {.rate = progress.rate + 0.125, .step = progress.step + (std::int64_t{1} << 40)};
    notes += std::string("a\0\xff\n", 4);
    static_cast<void>(batches.next(comm));
    const auto ahead = hvcore::sampler(batches).next(comm);
    std::ranges::copy(ahead.value().indices, next_batch.begin());
  }
};

constexpr int commits = 3;

inline void write(const char* directory) {
  hvcore::communicator<hvcore::shm_backend> comm;
  hvcore::elastic_state state({.directory = directory, .keep_on_disk = 1});
  trainer written;
  written.track_in(state);
  state.sync(comm);
  for (int commit = 0; commit < commits; ++commit) {
    written.advance(comm);
    state.commit();
  }
}

inline void require(bool holds, const std::string& entry) {
  if (!holds) {
    throw std::runtime_error(entry + " was not restored");
  }
}

inline void restore(const char* directory) {
  hvcore::communicator<hvcore::shm_backend> comm;
  hvcore::elastic_state state({.directory = directory});
  trainer restored;
  restored.track_in(state);
  state.sync(comm);

  trainer expected;
  for (int commit = 0; commit < commits; ++commit) {
    expected.advance(comm);
  }
  require(state.commit_count() == commits, "the count of commits");
  require(restored.weights == expected.weights, "a tensor");
  require(restored.epochs == expected.epochs, "a number");
  require(restored.progress == expected.progress, "a struct");
  require(restored.notes == expected.notes, "a string");
  require(restored.next_batch == expected.next_batch, "the next batch");
  require(restored.batches.next(comm).value().indices == restored.next_batch, "the position");
}

}  // namespace commit_file

int main(int argc, char** argv) try {
  const std::string_view action = argc == 3 ? argv[1] : "";
  if (action == "write") {
    commit_file::write(argv[2]);
  } else if (action == "restore") {
    commit_file::restore(argv[2]);
  } else {
    throw std::invalid_argument("usage: commit_file write|restore DIRECTORY");
  }
  return 0;
} catch (const std::exception& problem) {
  std::fprintf(stderr, "commit_file: %s\n", problem.what());
  return 1;
}
