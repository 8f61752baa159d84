// How a reduction splits into one inside the hosts and one between them, with no loss of accuracy.
#pragma once

#include <hvcore/kernels/convert.hpp>
#include <hvcore/kernels/reduce.hpp>
#include <hvcore/reduction.hpp>
#include <hvcore/spaces/workspace.hpp>

namespace hvcore::detail::hierarchy {

/// A scaled integer reduction accumulates in 64 bits, which a host's partial result would not hold.
inline bool needs_one_level(const reduction& how) {
  const reduce_rule& rule = how.rule;
  return !is_floating(how.element.type) &&
         (rule.divisor != 1 || rule.prescale != 1 || rule.postscale != 1);
}

inline bool is_half_type(element_type type) {
  return type == element_type::float16 || type == element_type::bfloat16;
}

/// Half types are widened to float for both stages, and so still round once.
struct stages {
  explicit stages(const reduction& how) : inside(how), between(how) {
    if (how.element.type == element_type::float16) {
      widen_from<float16>();
    } else if (how.element.type == element_type::bfloat16) {
      widen_from<bfloat16>();
    }
    inside.rule = {.op = how.rule.op};
    if (!needs_one_level(how)) {
      std::swap(inside.rule.prescale, between.rule.prescale);
    }
  }

  [[nodiscard]] bool widens() const { return widening.changes_anything(); }

  reduction inside;
  reduction between;
  conversion widening{};
  conversion narrowing{};

 private:
  template <class Half>
  void widen_from() {
    constexpr element_type half = element_of<Half>.type;
    widening.from = narrowing.to = half;
    widening.to = narrowing.from = element_type::float32;
    widening.codec = &convert_elements<Half, float>;
    narrowing.codec = &convert_elements<float, Half>;
    inside.element = between.element = element_of<float>;
    inside.kernel = between.kernel = &reduce_elements<float>;
  }
};

}  // namespace hvcore::detail::hierarchy
