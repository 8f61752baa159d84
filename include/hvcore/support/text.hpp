// Building the text of errors and reports, without iostreams or locales.
#pragma once

#include <array>
#include <charconv>
#include <concepts>
#include <cstddef>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

namespace hvcore::detail {

/// One argument of concat(): text or a number. Keeps the code at each call site small.
class text_piece {
 public:
  explicit text_piece(std::string_view text) : text_(text) {}

  template <std::signed_integral T>
  explicit text_piece(T value) : form_(form::signed_integer), signed_(value) {}

  template <std::unsigned_integral T>
  explicit text_piece(T value) : form_(form::unsigned_integer), unsigned_(value) {}

  explicit text_piece(double value) : form_(form::real), real_(value) {}

  void append_to(std::string& out) const {
    switch (form_) {
      case form::text:
        out += text_;
        break;
      case form::signed_integer:
        append_number(out, signed_);
        break;
      case form::unsigned_integer:
        append_number(out, unsigned_);
        break;
      case form::real:
        append_number(out, real_);
        break;
    }
  }

 private:
  enum class form : unsigned char { text, signed_integer, unsigned_integer, real };

  template <class T>
  static void append_number(std::string& out, T value) {
    std::array<char, 32> digits{};
    const char* end = std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr;
    out.append(digits.data(), static_cast<std::size_t>(end - digits.data()));
  }

  form form_ = form::text;
  union {
    std::string_view text_;
    long long signed_;
    unsigned long long unsigned_;
    double real_;
  };
};

[[gnu::noinline]] inline void append_pieces(std::string& out,
                                            std::initializer_list<text_piece> pieces) {
  for (const text_piece& piece : pieces) {
    piece.append_to(out);
  }
}

template <class... Parts>
void append(std::string& out, const Parts&... parts) {
  append_pieces(out, {text_piece(parts)...});
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string out;
  append(out, parts...);
  return out;
}

inline void append_hex(std::string& out, unsigned char byte) {
  constexpr std::string_view digits = "0123456789abcdef";
  out += digits[byte / 16];
  out += digits[byte % 16];
}

/// A user's text in quotes, cut to a readable length. Control characters are escaped, so that it
/// can neither forge a log line nor drive a terminal.
[[gnu::cold]] inline std::string in_quotes(std::string_view text) {
  constexpr std::size_t longest = 256;
  std::string out = "'";
  for (const char c : text.substr(0, longest)) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < 0x20 || byte == 0x7f) {
      out += "\\x";
      append_hex(out, byte);
    } else {
      out += c;
    }
  }
  out += text.size() > longest ? "'..." : "'";
  return out;
}

/// "rank 3" or "ranks 0-2, 5", from ascending ranks.
[[gnu::cold]] inline std::string rank_list(std::span<const int> ranks) {
  constexpr std::size_t most_runs = 16;
  std::string out = ranks.size() == 1 ? "rank " : "ranks ";
  std::size_t first = 0;
  for (std::size_t runs = 0; first < ranks.size() && runs < most_runs; ++runs) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) {
      ++last;
    }
    append(out, first == 0 ? "" : ", ", ranks[first]);
    if (last > first) {
      append(out, "-", ranks[last]);
    }
    first = last + 1;
  }
  if (first < ranks.size()) {
    append(out, " and ", ranks.size() - first, " more");
  }
  return out;
}

/// "1.25 s", to the millisecond.
inline std::string seconds_text(double seconds) {
  const auto milliseconds = static_cast<long long>(seconds * 1000);
  return concat(static_cast<double>(milliseconds) / 1000, " s");
}

}  // namespace hvcore::detail
