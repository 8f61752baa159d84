// The types of element that a tensor can hold, as C++ types and as run-time values. They are listed
// once, in detail::visit_element_type(), and their sizes, traits and names are derived from it.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <ratio>
#include <string>
#include <type_traits>
#include <utility>

#include <hvcore/detail/support/text.hpp>
#include <hvcore/detail/support/type_name.hpp>
#include <hvcore/half.hpp>

// CUDA's types of 16 and 8 bits have the same bits as hvcore's, and are accepted in their place.
struct __half;         // NOLINT(*-identifier*)
struct __nv_bfloat16;  // NOLINT(*-identifier*)
struct __nv_fp8_e4m3;  // NOLINT(*-identifier*)
struct __nv_fp8_e5m2;  // NOLINT(*-identifier*)

namespace hvcore {

/// The type of a tensor's elements, as a run-time value. The values are sent between ranks, so they
/// never change, and a new enumerator goes last.
enum class element_type : std::uint8_t {
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  boolean,
  opaque,  ///< Any other trivially copyable type. It can be transferred, but not reduced.
  float8_e4m3,
  float8_e5m2,
  complex64,   ///< std::complex<float>
  complex128,  ///< std::complex<double>
};

/// An element's type and its size in bytes.
struct element_info {
  element_type type = element_type::opaque;
  std::uint32_t size = 1;

  /// Tells opaque types of one size apart. element_of derives it from the name of the C++ type. It
  /// is 0 for a reducible type, and for an opaque one of which only the size is known.
  std::uint64_t fingerprint = 0;

  /// Fingerprints are compared only if both are known.
  friend constexpr bool operator==(element_info a, element_info b) {
    return a.type == b.type && a.size == b.size &&
           (a.fingerprint == b.fingerprint || a.fingerprint == 0 || b.fingerprint == 0);
  }

  /// A structured binding has two names, as in `auto [type, size] = element`.
  template <std::size_t Index, class Info>
    requires std::same_as<std::remove_cvref_t<Info>, element_info>
  friend constexpr auto&& get(Info&& element) {
    if constexpr (Index == 0) {
      return std::forward<Info>(element).type;
    } else {
      return std::forward<Info>(element).size;
    }
  }
};

/// A floating-point storage type that is narrower than float. Arithmetic on it is done in float.
template <class T>
concept half_element = std::same_as<T, float16> || std::same_as<T, bfloat16> ||
                       std::same_as<T, float8_e4m3> || std::same_as<T, float8_e5m2>;

/// A floating-point element type. Only these can be combined by Adasum.
template <class T>
concept floating_element = std::same_as<T, float> || std::same_as<T, double> || half_element<T>;

namespace detail {

template <class T>
concept float8_element = half_element<T> && sizeof(T) == 1;

/// Stands for std::complex, whose layout the standard fixes.
template <class Real>
struct complex_parts {
  using part = Real;

  Real real;
  Real imaginary;
};

template <class T>
concept complex_element =
    std::same_as<T, complex_parts<float>> || std::same_as<T, complex_parts<double>>;

/// Maps a type that has the same bits as one of hvcore's own to that type, and any other to itself.
template <class T>
struct stored : std::type_identity<T> {};

template <>
struct stored<__half> : std::type_identity<float16> {};

template <>
struct stored<__nv_bfloat16> : std::type_identity<bfloat16> {};

template <>
struct stored<__nv_fp8_e4m3> : std::type_identity<float8_e4m3> {};

template <>
struct stored<__nv_fp8_e5m2> : std::type_identity<float8_e5m2> {};

/// _Float16 is recognised by its name, because no macro says whether C++ code may mention it.
template <class T>
  requires(!std::is_class_v<T> && !std::integral<T> && spelling_of<T>() == "_Float16")
struct stored<T> : std::type_identity<float16> {};

/// std::complex is recognised by its name too. A program may not declare it, and <complex> would
/// bring <sstream> and <cmath> into every file.
template <template <class...> class Template, class Real>
  requires((std::same_as<Real, float> || std::same_as<Real, double>) &&
           spelling_of<Template<Real>>().starts_with("std::") &&
           unqualified_name(spelling_of<Template<Real>>()) == "complex")
struct stored<Template<Real>> : std::type_identity<complex_parts<Real>> {};

template <class T>
using stored_t = typename stored<T>::type;

}  // namespace detail

/// A type that reductions accept: a floating_element, `_Float16`, one of CUDA's floating-point
/// types of 16 or 8 bits, a std::complex of float or double, an integer of up to 64 bits, or bool.
template <class T>
concept reducible =
    floating_element<detail::stored_t<T>> || detail::complex_element<detail::stored_t<T>> ||
    (std::integral<T> && sizeof(T) <= 8);

namespace detail {

/// One row of the table of element types. `T` is the C++ type, or void for an opaque element.
template <class T>
struct element_row {
  static_assert(reducible<T> || std::is_void_v<T>,
                "hvcore: every element type must satisfy the concept `reducible`");

  const char* name;
};

/// The table of element types. Returns `visit(row)` for the row of `type`. A value that is not an
/// enumerator gets the row of `opaque`.
template <class Visit>
constexpr auto visit_element_type(element_type type, Visit visit) {
  switch (type) {
    case element_type::int8:
      return visit(element_row<std::int8_t>{"int8"});
    case element_type::int16:
      return visit(element_row<std::int16_t>{"int16"});
    case element_type::int32:
      return visit(element_row<std::int32_t>{"int32"});
    case element_type::int64:
      return visit(element_row<std::int64_t>{"int64"});
    case element_type::uint8:
      return visit(element_row<std::uint8_t>{"uint8"});
    case element_type::uint16:
      return visit(element_row<std::uint16_t>{"uint16"});
    case element_type::uint32:
      return visit(element_row<std::uint32_t>{"uint32"});
    case element_type::uint64:
      return visit(element_row<std::uint64_t>{"uint64"});
    case element_type::float16:
      return visit(element_row<float16>{"float16"});
    case element_type::bfloat16:
      return visit(element_row<bfloat16>{"bfloat16"});
    case element_type::float32:
      return visit(element_row<float>{"float32"});
    case element_type::float64:
      return visit(element_row<double>{"float64"});
    case element_type::boolean:
      return visit(element_row<bool>{"bool"});
    case element_type::float8_e4m3:
      return visit(element_row<float8_e4m3>{"float8_e4m3"});
    case element_type::float8_e5m2:
      return visit(element_row<float8_e5m2>{"float8_e5m2"});
    case element_type::complex64:
      return visit(element_row<complex_parts<float>>{"complex64"});
    case element_type::complex128:
      return visit(element_row<complex_parts<double>>{"complex128"});
    case element_type::opaque:
      break;
  }
  return visit(element_row<void>{"opaque"});
}

/// What code needs to know about an element type at run time. The defaults describe `opaque`.
struct element_traits {
  std::uint8_t size = 0;     ///< In bytes.
  bool is_floating = false;  ///< False for complex types.
  bool is_half = false;
  bool is_signed = false;  ///< True for signed integers and for floating-point types.
  bool is_complex = false;
};

/// Computes traits from the table. Code that runs often calls traits_of() instead.
constexpr element_traits derive_traits(element_type type) {
  return visit_element_type(type, []<class T>(element_row<T> /*row*/) -> element_traits {
    if constexpr (std::is_void_v<T>) {
      return {};
    } else {
      return {.size = sizeof(T),
              .is_floating = floating_element<T>,
              .is_half = half_element<T>,
              .is_signed = floating_element<T> || std::is_signed_v<T>,
              .is_complex = complex_element<T>};
    }
  });
}

/// The traits of every value that an element_type can hold, so that a lookup needs no range check.
inline constexpr auto element_traits_table = [] {
  std::array<element_traits, std::size_t{1} << (8 * sizeof(element_type))> table{};
  for (std::size_t value = 0; value < table.size(); ++value) {
    table[value] = derive_traits(static_cast<element_type>(value));
  }
  return table;
}();

constexpr element_traits traits_of(element_type type) {
  return element_traits_table[static_cast<std::size_t>(type)];
}

/// Whether `type` has a C++ type of its own in the table, which `opaque` has not.
constexpr bool is_reducible(element_type type) {
  return traits_of(type).size != 0;
}

constexpr bool is_floating(element_type type) {
  return traits_of(type).is_floating;
}

constexpr bool is_half(element_type type) {
  return traits_of(type).is_half;
}

constexpr bool is_complex(element_type type) {
  return traits_of(type).is_complex;
}

/// Whether arithmetic on `type` rounds, as it does on real and complex floating-point types.
constexpr bool is_inexact(element_type type) {
  return is_floating(type) || is_complex(type);
}

/// Returns how many real numbers an element holds.
constexpr std::size_t parts_of(element_type type) {
  return is_complex(type) ? 2 : 1;
}

/// Pairs a reducible type with its size.
constexpr element_info info_of(element_type type) {
  return {type, traits_of(type).size};
}

inline constexpr std::size_t element_type_count = [] {
  std::size_t count = 0;
  for (const element_traits& traits : element_traits_table) {
    count += traits.size != 0 ? 1 : 0;
  }
  return count;
}();

/// Every reducible element type, in ascending order of value. `opaque` is not among them.
inline constexpr auto all_element_types = [] {
  std::array<element_type, element_type_count> types{};
  for (std::size_t value = 0, found = 0; found < types.size(); ++value) {
    if (const auto type = static_cast<element_type>(value); is_reducible(type)) {
      types[found++] = type;
    }
  }
  return types;
}();

template <class T>
concept integer_element = std::integral<T> && !std::same_as<T, bool>;

/// Whether ranks may mix `A` and `B` in one collective. Integers are compared by width and sign, so
/// that `long` and `long long` are one element type.
template <class A, class B>
concept same_element =
    std::same_as<A, B> || (integer_element<A> && integer_element<B> && sizeof(A) == sizeof(B) &&
                           std::is_signed_v<A> == std::is_signed_v<B>);

/// Searches the table for the row of `T`. Returns `opaque` if there is none.
template <class T>
constexpr element_type find_element_type() {
  for (const element_type type : all_element_types) {
    if (visit_element_type(type,
                           []<class Row>(element_row<Row>) { return same_element<T, Row>; })) {
      return type;
    }
  }
  return element_type::opaque;
}

template <class T>
constexpr element_type classify() {
  if constexpr (reducible<T>) {
    constexpr element_type type = find_element_type<T>();
    static_assert(type != element_type::opaque,
                  "hvcore: every reducible type needs a row in visit_element_type()");
    return type;
  } else {
    return element_type::opaque;
  }
}

template <class T>
constexpr std::uint64_t fingerprint_of();

/// Adds the template arguments of `T` to a fingerprint, if they are all types or `T` is an array.
/// They come from the type system, because compilers spell them differently.
template <class T>
struct template_arguments {
  static constexpr void add_to(type_fingerprint& /*fingerprint*/) {}
};

template <template <class...> class Template, class... Arguments>
struct template_arguments<Template<Arguments...>> {
  static constexpr void add_to([[maybe_unused]] type_fingerprint& fingerprint) {
    (fingerprint.add(fingerprint_of<std::remove_cv_t<Arguments>>()), ...);
  }
};

template <class T, std::size_t Size>
struct template_arguments<std::array<T, Size>> {
  static constexpr void add_to(type_fingerprint& fingerprint) {
    fingerprint.add(fingerprint_of<std::remove_cv_t<T>>()).add(Size);
  }
};

/// This tells the units of std::chrono apart.
template <std::intmax_t Numerator, std::intmax_t Denominator>
struct template_arguments<std::ratio<Numerator, Denominator>> {
  static constexpr void add_to(type_fingerprint& fingerprint) {
    fingerprint.add(static_cast<std::uint64_t>(Numerator))
        .add(static_cast<std::uint64_t>(Denominator));
  }
};

/// Returns a value for `T` that is the same in every program and with every compiler.
template <class T>
constexpr std::uint64_t fingerprint_of() {
  if constexpr (reducible<T>) {
    return static_cast<std::uint64_t>(classify<stored_t<T>>());
  } else {
    constexpr bool is_declared = std::is_class_v<T> || std::is_union_v<T> || std::is_enum_v<T>;
    type_fingerprint fingerprint(is_declared ? unqualified_name(spelling_of<T>()) : "");
    template_arguments<T>::add_to(fingerprint);
    return fingerprint.value();
  }
}

template <class T>
constexpr element_info describe_element() {
  return {classify<stored_t<T>>(), sizeof(T), reducible<T> ? 0 : fingerprint_of<T>()};
}

}  // namespace detail

/// The element_info of the C++ type `T`. Its type is `opaque` unless `T` is reducible.
template <class T>
inline constexpr element_info element_of = detail::describe_element<std::remove_cv_t<T>>();

/// Returns the name that messages use, such as "float32", or "a type of 12 bytes (particle)" for an
/// opaque one.
[[gnu::cold, gnu::noinline]] inline std::string to_string(element_info element) {
  if (detail::is_reducible(element.type)) {
    return detail::visit_element_type(element.type, [](auto row) { return row.name; });
  }
  std::string text = detail::concat({"a type of ", element.size, " bytes"});
  if (element.fingerprint != 0) {
    detail::append(text, {" (", detail::type_fingerprint::text_of(element.fingerprint), ")"});
  }
  return text;
}

}  // namespace hvcore

template <>
struct std::tuple_size<hvcore::element_info> : std::integral_constant<std::size_t, 2> {};

template <std::size_t Index>
struct std::tuple_element<Index, hvcore::element_info>
    : std::conditional<Index == 0, hvcore::element_type, std::uint32_t> {};
