// The class template behind any_backend. Its arguments list the backends that a file was compiled
// with. All that depends on that list is in the template, so files with different lists can share a
// program, and the functions that are compiled separately need not know any of them.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>

#include <hvcore/detail/backends/any/backend_kind.hpp>
#include <hvcore/detail/recovery/resizable_group.hpp>
#include <hvcore/detail/transport/forwarding_backend.hpp>

namespace hvcore::detail {

struct backend_selection {
  backend_choice choice;
  bool is_logged = false;  ///< False for a group that inherits its parent's choice.
};

/// Selects `wanted`, or else what the environment calls for. Throws usage_error if that is not
/// among the `built` backends.
backend_selection select_backend(std::span<const backend_kind> built, bool mpi_speaks_pmi,
                                 std::optional<backend_kind> wanted);

/// Connects the selected backend, and logs the choice.
backend_properties connect_selected(transport& chosen, const backend_selection& selection,
                                    const backend_context& context);

/// Whether a backend runs on an MPI that can be started through PMI, as MPICH and its derivatives
/// can.
template <class Backend>
inline constexpr bool speaks_pmi = false;

/// Pairs a backend's type with its name at run time.
template <backend_kind Kind, backend Backend>
struct candidate {
  static constexpr backend_kind kind = Kind;
  using type = Backend;
};

/// A backend that is one of the `Candidates`, chosen at run time. The member functions without a
/// comment are the operations of <hvcore/backend.hpp>, which are for a communicator to call.
template <class... Candidates>
class one_of : public forwarding_backend {
 public:
  /// The backends that this type can choose from.
  static constexpr std::array<backend_kind, sizeof...(Candidates)> built{Candidates::kind...};

  /// Uses the backend that HVCORE_BACKEND names, or else the one that suits the launch best. Throws
  /// usage_error if that one is not `built`, or if the environment is malformed.
  one_of() : one_of(select(std::nullopt)) {}

  /// Uses the given backend. Throws usage_error if it is not `built`.
  explicit one_of(backend_kind kind) : one_of(select(kind)) {}

  /// Returns which backend was chosen, and why.
  [[nodiscard]] const backend_choice& choice() const { return selection_.choice; }

  backend_properties connect(const backend_context& context) {
    return connect_selected(target(), selection_, context);
  }

  void set_chunk_size(std::size_t size) { target().set_chunk_size(size); }

  /// Returns whether the chosen backend has allreduce() and reducescatter(). If not, they throw.
  [[nodiscard]] bool reduces_segments() const { return target().reduces_segments(); }

  bool can_reduce(element_type type, reduce_op op) { return target().reduces_array(type, op); }

  void reduce_array(const std::byte* input, std::byte* output, std::size_t count, element_type type,
                    reduce_op op, int root) {
    target().reduce_array(input, output, count, type, op, root);
  }

  shared_block allocate(std::size_t size) {
    return visit([&](auto& chosen) { return chosen.allocate(size); });
  }

  one_of split(std::span<const int> members) {
    return visit([&](auto& chosen) { return one_of(choice(), chosen.wrapped().split(members)); });
  }

  /// Returns whether the chosen backend has agree() and regroup(). If not, they throw usage_error.
  [[nodiscard]] bool can_shrink() const {
    return visit([]<class B>(transport_for<B>&) { return shrinking_backend<B>; });
  }

  vote_result agree(bool vote, const shrink_options& options, const watchdog& watch) {
    return visit_shrinking<vote_result>(
        [&](auto& chosen) { return chosen.agree(vote, options, watch); });
  }

  one_of regroup(const watchdog& watch) {
    return visit_shrinking<one_of>(
        [&](auto& chosen) { return one_of(choice(), chosen.regroup(watch)); });
  }

  resizable_group* resizable() {
    return visit([]<class B>(transport_for<B>& chosen) -> resizable_group* {
      if constexpr (resizable_backend<B>) {
        return chosen.wrapped().resizable();
      } else {
        return nullptr;
      }
    });
  }

 protected:
  /// Lets a derived class make the selection, which must be of a backend that is `built`.
  /// `make(std::type_identity<B>())` must return that backend, whose type is B.
  template <class Make>
  one_of(backend_selection selection, const Make& make)
      : forwarding_backend(with_type_of<Candidates...>(
            selection.choice.kind, [&](auto type) { return erase_backend(make(type)); })),
        selection_(std::move(selection)) {}

 private:
  explicit one_of(backend_selection selection)
      : one_of(std::move(selection), []<class B>(std::type_identity<B>) { return B(); }) {}

  static backend_selection select(std::optional<backend_kind> wanted) {
    return select_backend(built, (speaks_pmi<typename Candidates::type> || ...), wanted);
  }

  /// Wraps the result of a split or a recovery.
  template <class Backend>
  one_of(const backend_choice& inherited, Backend made)
      : forwarding_backend(erase_backend(std::move(made))), selection_{inherited} {}

  template <class Backend>
  static std::unique_ptr<transport> erase_backend(Backend made) {
    return std::make_unique<nested_transport_for<Backend>>(std::move(made));
  }

  /// Returns `action(std::type_identity<B>())` for the backend B of `kind`, which must be `built`.
  template <class First, class... Rest, class Action>
  static auto with_type_of([[maybe_unused]] backend_kind kind, const Action& action) {
    if constexpr (sizeof...(Rest) != 0) {
      if (kind != First::kind) {
        return with_type_of<Rest...>(kind, action);
      }
    }
    return action(std::type_identity<typename First::type>());
  }

  /// Returns `action(transport_for<B>&)` for the chosen backend.
  template <class Action>
  [[nodiscard]] auto visit(const Action& action) const {
    return with_type_of<Candidates...>(choice().kind, [&]<class B>(std::type_identity<B>) {
      return action(static_cast<transport_for<B>&>(target()));
    });
  }

  /// Returns `action(B&)` for the chosen backend, or throws if it is not a shrinking_backend.
  template <class Result, class Action>
  Result visit_shrinking(const Action& action) {
    return visit([&]<class B>(transport_for<B>& chosen) -> Result {
      if constexpr (shrinking_backend<B>) {
        return action(chosen.wrapped());
      } else {
        raise<usage_error>({"the backend ", to_string(choice().kind), " cannot shrink"});
      }
    });
  }

  backend_selection selection_;
};

template <class... Candidates>
inline constexpr bool only_forwards<one_of<Candidates...>> = true;

}  // namespace hvcore::detail
