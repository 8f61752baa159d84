// Builds the text of errors and reports, without iostreams or locales.
#pragma once

#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore::detail {

/// A string or a number that concat() joins with others. A call site only stores the value, and one
/// function formats all pieces, which keeps the many error paths small and quick to compile.
class text_piece {
 public:
  // NOLINTBEGIN(*-explicit-*): pieces are written as a braced list.
  text_piece(const char* characters) : form_(form::terminated), characters_(characters) {}
  text_piece(std::string_view view) : form_(form::view), view_(view) {}
  text_piece(const std::string& string) : text_piece(std::string_view(string)) {}
  text_piece(int value) : text_piece(long{value}) {}
  text_piece(long value) : form_(form::signed_integer), signed_(value) {}
  text_piece(long long value) : text_piece(static_cast<long>(value)) {}
  text_piece(unsigned value) : text_piece(long{value}) {}
  text_piece(unsigned long value) : form_(form::unsigned_integer), unsigned_(value) {}
  text_piece(double value) : form_(form::real), real_(value) {}
  // NOLINTEND(*-explicit-*)

  void append_to(std::string& out) const;

 private:
  static_assert(sizeof(long) == 8, "hvcore needs a 64-bit system");
  enum class form : char { terminated, view, signed_integer, unsigned_integer, real };

  form form_;
  union {
    const char* characters_;
    std::string_view view_;
    long signed_;
    unsigned long unsigned_;
    double real_;
  };
};

using text_pieces = std::initializer_list<text_piece>;

void append(std::string& out, text_pieces pieces);
std::string concat(text_pieces pieces);

/// Appends two hexadecimal digits.
void append_hex(std::string& out, unsigned char byte);

/// Returns a user's text in quotes, cut to a readable length. Control characters are escaped, so
/// that it can neither forge a log line nor drive a terminal.
[[gnu::cold]] std::string in_quotes(std::string_view given);

/// Returns a text such as "rank 3" or "ranks 0-2, 5". The ranks must be in ascending order.
[[gnu::cold]] std::string rank_list(std::span<const int> ranks);

/// Returns a text such as "1.25 s", rounded down to a millisecond.
std::string seconds_text(double seconds);

}  // namespace hvcore::detail

#if !defined(HVCORE_SEPARATE_COMPILATION)
#include <hvcore/detail/impl/text.hpp>
#endif
