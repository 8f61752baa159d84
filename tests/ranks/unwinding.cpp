// Tests what a rank's peers are told when its communicator ends while an exception propagates.

#include <functional>
#include <stdexcept>

#include "support/ranks.hpp"

namespace {

/// Calls `work` from a destructor, while an exception is propagating.
void run_while_unwinding(const std::function<void()>& work) {
  struct cleanup {
    const std::function<void()>& work;

    cleanup(const cleanup&) = delete;
    cleanup& operator=(const cleanup&) = delete;
    explicit cleanup(const std::function<void()>& given) : work(given) {}
    ~cleanup() { work(); }
  };
  test::expect_error<std::runtime_error>([&] {
    const cleanup at_exit(work);
    throw std::runtime_error("unrelated");
  });
}

}  // namespace

TEST_CASE("a communicator that an exception destroys tells its peers so") {
  test::run_ranks(2, [](test::communicator& comm) {
    if (comm.rank() == 0) {
      test::expect_error<std::runtime_error>([&] {
        const test::communicator child = comm.split(0);
        throw std::runtime_error("out of data");
      });
    } else {
      test::communicator child = comm.split(0);
      test::expect_error<hvcore::peer_error>([&] { child.barrier(); },
                                             {"rank 0 left: an exception was propagating"});
    }
    comm.barrier();
  });
}

TEST_CASE("a communicator that lives inside a destructor leaves normally during unwinding") {
  test::run_ranks(2, [](test::communicator& comm) {
    if (comm.rank() == 0) {
      run_while_unwinding([&] { const test::communicator child = comm.split(0); });
    } else {
      test::communicator child = comm.split(0);
      test::expect_error<hvcore::peer_error>([&] { child.barrier(); },
                                             {"rank 0 left the communicator while it was still"});
    }
    comm.barrier();
  });
}

TEST_CASE("a communicator that is moved or assigned to during unwinding still tells its peers") {
  const bool assigns = GENERATE(false, true);
  test::run_ranks(2, [&](test::communicator& comm) {
    test::communicator child = comm.split(0);
    test::communicator empty = comm.split(-1);
    if (comm.rank() == 1) {
      test::expect_error<hvcore::peer_error>([&] { child.barrier(); },
                                             {"rank 0 left: an exception was propagating"});
    } else if (assigns) {
      run_while_unwinding([&] { child = std::move(empty); });
    } else {
      run_while_unwinding([&] { const test::communicator last = std::move(child); });
    }
    comm.barrier();
  });
}
