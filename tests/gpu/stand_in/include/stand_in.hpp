// What tests can ask of the stand-in for CUDA and NCCL.
//
// It has eight GPUs. Streams run as late as CUDA allows: work starts only when something waits for
// it, or after 20 ms. New memory is filled with rubbish and freed memory is unmapped. Where the
// processor has protection keys, host code that touches GPU memory crashes. A call that breaks one
// of these documented rules fails, or ends the process with the rule's name:
//
// - events, streams and kernels belong to one device;
// - only the base of a cudaMalloc block is exported, never to its own process, and an exporter
//   frees memory or an event only after all importers have closed it;
// - NCCL gets GPU memory, the same call on every rank, and in-place buffers at the right offset;
// - NCCL is called by one thread at a time, and not while a non-blocking call is in progress;
// - two NCCL ranks on one host do not share a GPU;
// - events are queried in a way that does not break the capture of a graph.
//
// As NCCL may, its teardown waits for every living rank, and one rank's abort ends the others' work
// too.
// As in CUDA, a call blocks while its stream is full, and using a device makes a context on it.
#pragma once

#include <atomic>
#include <string>

namespace stand_in {

struct totals {
  std::atomic<int> allocations;        ///< Of memory, events and streams.
  std::atomic<int> device_wide_waits;  ///< Frees, and first launches of kernels not yet loaded.
  std::atomic<int> launches;
  std::atomic<unsigned> contexts;  ///< It has a bit for each device on which there is a context.
};

totals& counted();

/// Returns the label of the last NVTX range that the calling thread began.
const std::string& last_profiler_range();

/// From now on NCCL's work never ends, and its asynchronous error is set.
void cut_network();

/// By default, work that needs a dead rank waits for ever, as it does over NVLink. After this call,
/// NCCL reports a remote error, as it does on a network. A wait for a dead process's event ends,
/// which CUDA does not rule out.
void notice_dead_ranks();

/// Sets what ncclGetVersion() reports in this process.
void set_nccl_version(int version);

}  // namespace stand_in
