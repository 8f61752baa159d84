// Building the text of errors and reports, without iostreams or locales.
#pragma once

#include <array>
#include <charconv>
#include <cstddef>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include <hvcore/support/lean_vector.hpp>

namespace hvcore::detail {

class text;

/// Text or a number, as one of the things that concat() joins.
class text_piece {
 public:
  // NOLINTBEGIN(*-explicit-*): pieces are written as a braced list.
  text_piece(const char* characters) : form_(form::terminated), characters_(characters) {}
  text_piece(std::string_view view) : form_(form::view), view_(view) {}
  text_piece(const std::string& string) : text_piece(std::string_view(string)) {}
  text_piece(const text& other) : form_(form::other_text), text_(&other) {}
  text_piece(int value) : text_piece(long{value}) {}
  text_piece(long value) : form_(form::signed_integer), signed_(value) {}
  text_piece(long long value) : text_piece(static_cast<long>(value)) {}
  text_piece(unsigned value) : text_piece(long{value}) {}
  text_piece(unsigned long value) : form_(form::unsigned_integer), unsigned_(value) {}
  text_piece(double value) : form_(form::real), real_(value) {}
  // NOLINTEND(*-explicit-*)

 private:
  friend class text;
  static_assert(sizeof(long) == 8, "hvcore needs a 64-bit system");

  enum class form : char { terminated, view, other_text, signed_integer, unsigned_integer, real };

  form form_;
  union {
    const char* characters_;
    std::string_view view_;
    const text* text_;
    long signed_;
    unsigned long unsigned_;
    double real_;
  };
};

using text_pieces = std::initializer_list<text_piece>;

/// A string none of whose work is inlined. Most of hvcore's code explains things that have gone
/// wrong; written with std::string, that code took longer to compile than all the rest. Move-only.
class text {
 public:
  text() = default;

  // NOLINTBEGIN(*-explicit-*): it stands in for std::string.
  [[gnu::noinline]] text(const char* characters) { *this += characters; }
  [[gnu::noinline]] text(std::string_view view) { *this += view; }
  operator std::string_view() const { return {data(), size()}; }
  // NOLINTEND(*-explicit-*)

  [[nodiscard]] char* data() const { return characters_.data(); }
  [[nodiscard]] std::size_t size() const { return characters_.size(); }
  [[nodiscard]] bool empty() const { return size() == 0; }
  [[nodiscard, gnu::noinline]] std::string str() const { return std::string(*this); }

  void clear() { characters_.clear(); }
  [[gnu::noinline]] void resize(std::size_t size) { characters_.resize(size); }

  [[gnu::noinline]] text& operator+=(std::string_view more) {
    characters_.append(more.data(), more.size());
    return *this;
  }

  text& operator+=(char more) { return *this += std::string_view(&more, 1); }

  [[gnu::noinline]] void append(text_pieces pieces) {
    for (const text_piece& piece : pieces) {
      append(piece);
    }
  }

 private:
  void append(const text_piece& piece) {
    switch (piece.form_) {
      case text_piece::form::terminated:
        *this += piece.characters_;
        break;
      case text_piece::form::view:
        *this += piece.view_;
        break;
      case text_piece::form::other_text:
        *this += *piece.text_;
        break;
      case text_piece::form::signed_integer:
        *this += piece.signed_ < 0 ? "-" : "";
        append_digits(piece.signed_ < 0 ? -static_cast<unsigned long>(piece.signed_)
                                        : static_cast<unsigned long>(piece.signed_));
        break;
      case text_piece::form::unsigned_integer:
        append_digits(piece.unsigned_);
        break;
      case text_piece::form::real:
        append_digits(piece.real_);
        break;
    }
  }

  template <class Number>
  [[gnu::noinline]] void append_digits(Number value) {
    std::array<char, 32> digits{};
    const char* end = std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr;
    *this += std::string_view(digits.data(), static_cast<std::size_t>(end - digits.data()));
  }

  lean_vector<char> characters_;
};

[[gnu::noinline]] inline text concat(text_pieces pieces) {
  text out;
  out.append(pieces);
  return out;
}

inline void append_hex(text& out, unsigned char byte) {
  constexpr std::string_view digits = "0123456789abcdef";
  out += digits[byte / 16];
  out += digits[byte % 16];
}

/// A user's text in quotes, cut to a readable length. Control characters are escaped, so that it
/// can neither forge a log line nor drive a terminal.
[[gnu::cold]] inline text in_quotes(std::string_view given) {
  constexpr std::size_t longest = 256;
  text out = "'";
  for (const char c : given.substr(0, longest)) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < 0x20 || byte == 0x7f) {
      out += "\\x";
      append_hex(out, byte);
    } else {
      out += c;
    }
  }
  out += given.size() > longest ? "'..." : "'";
  return out;
}

/// "rank 3" or "ranks 0-2, 5", from ascending ranks.
[[gnu::cold]] inline text rank_list(std::span<const int> ranks) {
  constexpr std::size_t most_runs = 16;
  text out = ranks.size() == 1 ? "rank " : "ranks ";
  std::size_t first = 0;
  for (std::size_t runs = 0; first < ranks.size() && runs < most_runs; ++runs) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) {
      ++last;
    }
    out.append({first == 0 ? "" : ", ", ranks[first]});
    if (last > first) {
      out.append({"-", ranks[last]});
    }
    first = last + 1;
  }
  if (first < ranks.size()) {
    out.append({" and ", ranks.size() - first, " more"});
  }
  return out;
}

/// "1.25 s", to the millisecond.
inline text seconds_text(double seconds) {
  const auto milliseconds = static_cast<long long>(seconds * 1000);
  return concat({static_cast<double>(milliseconds) / 1000, " s"});
}

}  // namespace hvcore::detail
