#include <nccl.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <set>
#include <thread>
#include <utility>

#include "network.hpp"

using stand_in::broken_rule;
using stand_in::message;
using stand_in::network;

/// Queued work shares the ownership of a communicator, and so keeps it alive.
struct ncclComm : std::enable_shared_from_this<ncclComm> {
  std::shared_ptr<ncclComm> self;
  std::shared_ptr<stand_in::shareable> memory;
  int rank = 0;
  int size = 0;
  bool is_blocking = true;
  int groups = 0;
  std::function<ncclResult_t()> in_progress;  // Polled while it returns ncclInProgress.
  std::atomic<int> running = 0;
  std::atomic<bool> aborted = false;

  [[nodiscard]] network& wires() const { return *reinterpret_cast<network*>(memory->data()); }
};

namespace {

struct group {
  int depth = 0;
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<message> messages;
  std::vector<std::function<void()>> afterwards;
};

thread_local group open_group;
thread_local const char* last_problem = "";
std::atomic<bool> is_cut = false;
std::atomic<int> library_version = NCCL_VERSION_CODE;

class sole_caller {
 public:
  explicit sole_caller(ncclComm_t comm) {
    if (inside.exchange(true)) {
      broken_rule("one thread at a time calls NCCL for a GPU");
    }
    if (comm != nullptr && comm->in_progress) {
      broken_rule("a non-blocking call is polled to its end before the next");
    }
  }

  sole_caller(const sole_caller&) = delete;
  sole_caller& operator=(const sole_caller&) = delete;
  ~sole_caller() { inside = false; }

 private:
  static inline std::atomic<bool> inside = false;
};

/// Ends an NCCL call whose remaining work is `rest`.
ncclResult_t leave_in_progress(ncclComm& comm, std::function<ncclResult_t()> rest) {
  if (!comm.is_blocking) {
    comm.in_progress = std::move(rest);
    return ncclInProgress;
  }
  ncclResult_t result = rest();
  for (; result == ncclInProgress; result = rest()) {
    stand_in::pause_briefly();
  }
  return result;
}

template <class Visit>
auto with_type(ncclDataType_t type, Visit visit) {
  using types = std::tuple<std::int8_t, std::uint8_t, std::int32_t, std::uint32_t, std::int64_t,
                           std::uint64_t, float, double>;
  std::apply(
      [&, index = 0](auto... each) mutable { ((index++ == type ? visit(each) : void()), ...); },
      types());
}

std::size_t size_of(ncclDataType_t type, std::size_t count) {
  with_type(type, [&](auto element) { count *= sizeof(element); });
  return count;
}

template <class T>
T combined(ncclRedOp_t op, T a, T b) {
  using wrapping = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
  if (op == ncclMin || op == ncclMax) {
    return (op == ncclMin) == (b < a) ? b : a;
  }
  const auto x = static_cast<wrapping>(+a);
  const auto y = static_cast<wrapping>(+b);
  return static_cast<T>(op == ncclSum ? x + y : x * y);
}

/// Adds a call to the thread's open group, or runs it as a group of its own.
class call {
 public:
  call(ncclComm_t comm, cudaStream_t stream, const stand_in::call_signature& signature)
      : signature_(signature) {
    const sole_caller alone(comm);
    ++open_group.depth;
    open_group.comm = comm;
    open_group.stream = stream;
  }

  void send(int peer, const void* from, std::size_t size) const {
    add({peer, static_cast<const std::byte*>(from), nullptr, size, signature_});
  }

  void receive(int peer, void* to, std::size_t size) const {
    add({peer, nullptr, static_cast<std::byte*>(to), size, signature_});
  }

 private:
  static void add(const message& next) {
    if (next.size != 0) {
      open_group.messages.push_back(next);
    }
  }

  stand_in::call_signature signature_;
};

void check_buffer(const void* start, std::size_t size) {
  if (size != 0 && !stand_in::is_gpu_memory(start, size)) {
    broken_rule("NCCL's buffers are GPU memory");
  }
}

/// The input may overlap the output only at `in_place`.
void check_buffers(const void* input, std::size_t size, const void* output, std::size_t output_size,
                   std::size_t in_place = 0) {
  check_buffer(input, size);
  check_buffer(output, output_size);
  const auto* const from = static_cast<const std::byte*>(input);
  const auto* const to = static_cast<const std::byte*>(output);
  if (size != 0 && from < to + output_size && to < from + size && from != to + in_place) {
    broken_rule("NCCL's input and output overlap only at the documented in-place offset");
  }
}

/// A negative root gives every rank the result. The reduction starts at the last rank, because NCCL
/// does not promise rank order.
ncclResult_t reduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                    ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  const call made(comm, stream, {'r', count, type, op, static_cast<std::size_t>(root)});
  const std::size_t size = size_of(type, count);
  const bool gets_result = root < 0 || root == comm->rank;
  check_buffers(from, size, to, gets_result ? size : 0);
  const auto terms = std::make_shared<std::vector<std::byte>>(gets_result ? size * comm->size : 0);
  for (int peer = 0; peer < comm->size; ++peer) {
    made.send(peer, from, root < 0 || root == peer ? size : 0);
    made.receive(peer, terms->data() + (gets_result ? peer * size : 0), gets_result ? size : 0);
  }
  open_group.afterwards.emplace_back([=, ranks = comm->size] {
    with_type(type, [&]<class T>(T) {
      const T* const all = reinterpret_cast<const T*>(terms->data());
      for (std::size_t i = 0; i < count && gets_result; ++i) {
        T total = all[(ranks - 1) * count + i];
        for (int peer = ranks - 1; peer-- > 0;) {
          total = combined(op, total, all[peer * count + i]);
        }
        static_cast<T*>(to)[i] = total;
      }
    });
  });
  return ncclGroupEnd();
}

/// Holds the shared memory of the ids that this process has made and not yet used.
std::shared_ptr<stand_in::shareable>& unused_id() {
  thread_local std::shared_ptr<stand_in::shareable> memory;
  return memory;
}

ncclResult_t check_members(const ncclComm& comm) {
  std::set<int> gpus;
  for (int rank = 0; rank < comm.size; ++rank) {
    gpus.insert(comm.wires().members[rank]);
  }
  if (gpus.contains(0)) {
    return ncclInProgress;
  }
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (std::ssize(gpus) < comm.size && std::getenv("NCCL_HOSTID") == nullptr) {
    last_problem = "Duplicate GPU detected";
    return ncclInvalidUsage;
  }
  return ncclSuccess;
}

std::ptrdiff_t living_ranks(const ncclComm& comm) {
  const auto* const first = comm.wires().processes.begin();
  return std::count_if(first, first + comm.size,
                       [](int process) { return ::kill(process, 0) == 0; });
}

bool has_remote_error(const ncclComm& comm) {
  const auto* const first = comm.wires().processes.begin();
  return is_cut ||
         (comm.running != 0 && std::any_of(first, first + comm.size, &stand_in::is_noticed_dead));
}

}  // namespace

void stand_in::set_nccl_version(int version) {
  library_version = version;
}

void stand_in::cut_network() {
  is_cut = true;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return std::array{"no error", "invalid usage",
                    "remote process exited or there was a network error", "in progress"}
      .at(result);
}

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  return last_problem;
}

ncclResult_t ncclGetVersion(int* version) {
  *version = library_version;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  unused_id() = std::make_shared<stand_in::shareable>(sizeof(network));
  *id = unused_id()->handle();
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const sole_caller alone(nullptr);
  if (size > network::max_ranks) {
    return ncclInvalidUsage;
  }
  const auto made = std::make_shared<ncclComm>();
  made->self = made;
  made->memory = std::make_shared<stand_in::shareable>(id);
  made->rank = rank;
  made->size = size;
  made->is_blocking = config->blocking != 0;
  made->wires().processes[rank] = ::getpid();
  made->wires().members[rank] = 1 + stand_in::current_device();
  *comm = made.get();
  return leave_in_progress(*made, [joined = made.get(), kept = std::move(unused_id())] {
    return check_members(*joined);
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = comm->in_progress ? comm->in_progress() : ncclSuccess;
  if (*state != ncclInProgress) {
    comm->in_progress = nullptr;
    *state = has_remote_error(*comm) ? ncclRemoteError : *state;
  }
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return leave_in_progress(*comm,
                           [comm] { return comm->running != 0 ? ncclInProgress : ncclSuccess; });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm->running != 0) {
    broken_rule("a communicator with unfinished work is aborted, not destroyed");
  }
  return ncclCommAbort(comm);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm->running != 0) {
    comm->wires().has_aborted = true;
  }
  comm->aborted = true;
  for (++comm->wires().leaving; comm->wires().leaving < living_ranks(*comm);) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  comm->in_progress = nullptr;
  std::exchange(comm->self, nullptr).reset();
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++open_group.depth;
  return ncclSuccess;
}

/// Every third group reaches its stream only when it is polled.
ncclResult_t ncclGroupEnd() {
  if (--open_group.depth != 0 || open_group.comm == nullptr) {
    return ncclSuccess;
  }
  ncclComm& comm = *open_group.comm;
  const auto enqueue = [&comm, calls = std::exchange(open_group, {})] {
    ++comm.running;
    stand_in::stream::find(calls.stream)->push([kept = comm.shared_from_this(), calls] {
      while (is_cut && !kept->aborted) {
        stand_in::pause_briefly();
      }
      if (kept->wires().carry(kept->rank, calls.messages,
                              [&] { return kept->aborted || kept->wires().has_aborted; })) {
        std::ranges::for_each(calls.afterwards, [](const auto& step) { step(); });
      }
      --kept->running;
    });
    return ncclSuccess;
  };
  return ++comm.groups % 3 == 0 ? leave_in_progress(comm, enqueue) : enqueue();
}

ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  check_buffer(from, size_of(type, count));
  call(comm, stream, {'p', count, type}).send(peer, from, size_of(type, count));
  return ncclGroupEnd();
}

ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  check_buffer(to, size_of(type, count));
  call(comm, stream, {'p', count, type}).receive(peer, to, size_of(type, count));
  return ncclGroupEnd();
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  const call made(comm, stream, {'b', count, type, static_cast<std::size_t>(root)});
  const std::size_t size = size_of(type, count);
  check_buffers(from, comm->rank == root ? size : 0, to, size);
  for (int peer = 0; peer < comm->size && comm->rank == root; ++peer) {
    made.send(peer, from, size);
  }
  made.receive(root, to, size);
  return ncclGroupEnd();
}

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  const call made(comm, stream, {'g', count, type});
  const std::size_t size = size_of(type, count);
  check_buffers(from, size, to, size * comm->size, size * comm->rank);
  for (int peer = 0; peer < comm->size; ++peer) {
    made.send(peer, from, size);
    made.receive(peer, static_cast<std::byte*>(to) + peer * size, size);
  }
  return ncclGroupEnd();
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return reduce(from, to, count, type, op, -1, comm, stream);
}

ncclResult_t ncclReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return reduce(from, to, count, type, op, root, comm, stream);
}
