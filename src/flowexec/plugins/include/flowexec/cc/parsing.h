// This header trims text, and reads numbers from it.
#pragma once

#include <charconv>
#include <cstdint>

#include "flowexec/cc/string_utils.h"

namespace absl {

inline bool ConsumePrefix(string_view* text, string_view prefix) {
  return StartsWith(*text, prefix) && (text->remove_prefix(prefix.size()), true);
}
inline bool ConsumeSuffix(string_view* text, string_view suffix) {
  return EndsWith(*text, suffix) && (text->remove_suffix(suffix.size()), true);
}

inline bool ascii_isspace(unsigned char x) { return x == ' ' || (x >= '\t' && x <= '\r'); }
inline bool ascii_isdigit(unsigned char x) { return x >= '0' && x <= '9'; }
inline bool ascii_isalpha(unsigned char x) { return (x | 0x20) >= 'a' && (x | 0x20) <= 'z'; }
inline bool ascii_isalnum(unsigned char x) { return ascii_isalpha(x) || ascii_isdigit(x); }

inline string_view StripAsciiWhitespace(string_view text) {
  while (!text.empty() && ascii_isspace(text.front())) text.remove_prefix(1);
  while (!text.empty() && ascii_isspace(text.back())) text.remove_suffix(1);
  return text;
}

struct SkipWhitespace {
  bool operator()(string_view piece) const { return !StripAsciiWhitespace(piece).empty(); }
};

// Parses a decimal integer that fits an Int. A sign and surrounding white space are allowed.
template <typename Int>
bool SimpleAtoi(string_view text, Int* value) {
  text = StripAsciiWhitespace(text);
  if (ConsumePrefix(&text, "+") && StartsWith(text, "-")) return false;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), *value);
  return error == std::errc() && end == text.data() + text.size();
}

}  // namespace absl
