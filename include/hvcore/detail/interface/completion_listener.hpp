// How a language binding hears that a call has finished, without a thread that waits for the call.
#pragma once

namespace hvcore::detail {

class completion_listener {
 public:
  /// The call has finished on the host, with or without an error. This runs on any thread, under
  /// the engine's mutex. It must not block or call the communicator.
  virtual void on_finished() noexcept = 0;

 protected:
  ~completion_listener() = default;
};

}  // namespace hvcore::detail
