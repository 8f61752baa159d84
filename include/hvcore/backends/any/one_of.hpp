#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include <hvcore/backends/any/choice.hpp>
#include <hvcore/backends/transport.hpp>
#include <hvcore/support/out_of_sight.hpp>

namespace hvcore::detail {

template <backend_kind Kind, backend Backend>
struct candidate {
  static constexpr backend_kind kind = Kind;
  using type = Backend;
};

/// One of some `candidate`s, chosen at run time.
/// The member functions are those of <hvcore/backend.hpp>, for the communicator to call.
template <class... Candidates>
class one_of {
 public:
  /// Those that it can choose from.
  static constexpr std::array<backend_kind, sizeof...(Candidates)> built{Candidates::kind...};

  /// HVCORE_BACKEND, or else the best for the launch.
  one_of() : one_of(out_of_sight([] { return backend_chooser(built).from_environment(); })) {}

  explicit one_of(backend_kind kind)
      : one_of(out_of_sight(
            [=] { return backend_chooser(built).insist_on(kind, "the program has chosen"); })) {}

  /// What it picked, and why.
  [[nodiscard]] const backend_choice& choice() const { return choice_; }

  backend_properties connect(const backend_context& context) {
    const backend_properties properties = link_->connect(context);
    if (launched_.size > 1 && properties.place.size == 1) {
      link_->leave(nullptr);
      raise<usage_error>({launched_.size_variable, " is ", launched_.size, " but the backend ",
                          to_string(choice_.kind), " has one rank; start it with MPI's launcher"});
    }
    if (properties.place.rank == 0 && is_news_) {
      context.watch.log(log_level::info, concat({"the backend is ", to_string(choice_.kind),
                                                 ", because ", choice_.reason}));
    }
    return properties;
  }

  void start_exchange(const_bytes message) { link_->start_exchange(message); }
  exchange_result poll_exchange() { return link_->poll_exchange(); }
  bool exchange_requested() { return link_->exchange_requested(); }
  void idle(seconds limit) { link_->idle(limit); }
  void interrupt() { link_->interrupt(); }
  std::vector<int> absent_ranks() { return link_->absent_ranks(); }
  void leave(const failure* notice) { link_->leave(notice); }

  void set_chunk_size(std::size_t size) { link_->set_chunk_size(size); }

  void check_peers() {
    std::visit([](auto& chosen) { chosen->wrapped().check_peers(); }, chosen_);
  }

  void alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives,
                std::size_t largest) {
    link_->alltoall(sends, receives, largest);
  }

  void broadcast(mutable_bytes data, int root) { link_->broadcast(data, root); }

  void allgather(const_bytes input, std::byte* output, std::span<const std::size_t> offsets) {
    link_->allgather(input, output, offsets);
  }

  [[nodiscard]] bool reduces_segments() const { return link_->reduces_segments(); }

  void allreduce(const reduction& how, std::span<const segment> segments) {
    link_->allreduce(how, segments);
  }

  void reducescatter(const reduction& how, std::span<const const_bytes> shards, std::byte* output) {
    link_->reducescatter(how, shards, output);
  }

  bool can_reduce(element_type type, reduce_op op) { return link_->reduces_array(type, op); }

  void reduce_array(const std::byte* input, std::byte* output, std::size_t count, element_type type,
                    reduce_op op, int root) {
    link_->reduce_array(input, output, count, type, op, root);
  }

  shared_block allocate(std::size_t size) {
    return std::visit([&](auto& chosen) { return chosen->allocate(size); }, chosen_);
  }

  one_of split(std::span<const int> members) {
    return std::visit(
        [&](auto& chosen) { return one_of(choice_, chosen->wrapped().split(members)); }, chosen_);
  }

  [[nodiscard]] bool can_shrink() const {
    return std::visit([]<class B>(const held<B>&) { return shrinking_backend<B>; }, chosen_);
  }

  vote_result agree(bool vote, const shrink_options& options, const watchdog& watch) {
    return if_it_shrinks<vote_result>(
        [&](auto& chosen) { return chosen.agree(vote, options, watch); });
  }

  one_of regroup(const watchdog& watch) {
    return if_it_shrinks<one_of>(
        [&](auto& chosen) { return one_of(choice_, chosen.regroup(watch)); });
  }

 private:
  template <class Backend>
  using held = std::unique_ptr<transport_for<Backend>>;

  explicit one_of(backend_choice choice)
      : choice_(std::move(choice)),
        launched_(out_of_sight(launch_from_environment)),
        is_news_(true) {
    ((Candidates::kind == choice_.kind ? hold(typename Candidates::type()) : void()), ...);
  }

  template <class Backend>
  one_of(backend_choice choice, Backend made) : choice_(std::move(choice)) {
    hold(std::move(made));
  }

  template <class Backend>
  void hold(Backend made) {
    held<Backend> wrapped = std::make_unique<transport_for<Backend>>(std::move(made));
    link_ = wrapped.get();
    chosen_ = std::move(wrapped);
  }

  template <class Result, class Action>
  Result if_it_shrinks(Action action) {
    const auto visit = [&]<class B>(held<B>& chosen) -> Result {
      if constexpr (shrinking_backend<B>) {
        return action(chosen->wrapped());
      } else {
        raise<usage_error>({"the backend ", to_string(choice_.kind), " cannot shrink"});
      }
    };
    return std::visit(visit, chosen_);
  }

  backend_choice choice_;
  launch launched_;  // A subgroup has none.
  bool is_news_ = false;
  std::variant<held<typename Candidates::type>...> chosen_;
  transport* link_ = nullptr;
};

}  // namespace hvcore::detail
