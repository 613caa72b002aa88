// This header joins and formats strings, mostly for messages.
#pragma once

#include <cstdio>
#include <sstream>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

namespace flowexec {

// Converts a value for streaming. A stream would print a one-byte integer as a character, and
// refuse a scoped enum.
template <typename T>
decltype(auto) Printable(const T& value) {
  if constexpr (std::is_same_v<T, signed char> || std::is_same_v<T, unsigned char>) {
    return static_cast<int>(value);
  } else if constexpr (std::is_enum_v<T>) {
    return static_cast<long long>(value);
  } else {
    return (value);
  }
}

template <typename... Parts>
std::string Text(const Parts&... parts) {
  std::ostringstream text;
  ((text << Printable(parts)), ...);
  return text.str();
}

// Removes and returns the text of `format` before its next conversion.
inline std::string TakeLiteral(std::string_view* format) {
  std::string text;
  while (!format->empty() && (format->front() != '%' || format->substr(0, 2) == "%%")) {
    text += format->front();
    format->remove_prefix(format->front() == '%' ? 2 : 1);
  }
  return text;
}

template <typename T>
std::string Printed(const std::string& conversion, T value) {
  std::string text(std::snprintf(nullptr, 0, conversion.c_str(), value), ' ');
  std::snprintf(text.data(), text.size() + 1, conversion.c_str(), value);
  return text;
}

// Removes the conversion that `format` starts with, and returns `value` formatted by it. Unlike in
// printf, a conversion suits a value of any size.
template <typename T>
std::string TakeConversion(std::string_view* format, const T& value) {
  const size_t stop = format->find_first_not_of("+- #.0123456789", 1);
  const size_t last = format->find_first_not_of("hjlLqtz", stop);
  if (last == format->npos) return Text(std::exchange(*format, ""), value);
  const std::string flags(format->substr(0, stop));
  const char kind = (*format)[last];
  format->remove_prefix(last + 1);
  const auto is_among = [kind](std::string_view kinds) { return kinds.find(kind) != kinds.npos; };
  if constexpr (std::is_integral_v<T>) {
    if (kind == 'c') return Printed(flags + 'c', static_cast<int>(value));
    if (std::is_signed_v<T> && is_among("di")) return Printed(flags + "lld", (long long)value);
    const unsigned long long bits = std::make_unsigned_t<decltype(+value)>(value);
    if (is_among("diuoxX")) return Printed(flags + "ll" + (is_among("di") ? 'u' : kind), bits);
  }
  if constexpr (std::is_arithmetic_v<T>) {
    if (is_among("aAeEfFgG")) return Printed(flags + kind, static_cast<double>(value));
  }
  return Printed(flags + 's', Text(value).c_str());
}

}  // namespace flowexec

// Parts are passed by value, as a class's `static const int` has no address unless it is also
// defined.
namespace absl {

using std::string_view;

template <typename... Parts>
std::string StrCat(Parts... parts) {
  return flowexec::Text(parts...);
}

template <typename... Parts>
void StrAppend(std::string* text, Parts... parts) {
  *text += flowexec::Text(parts...);
}

template <typename Items>
std::string StrJoin(const Items& items, string_view separator) {
  std::string text;
  string_view gap;
  for (const auto& item : items) StrAppend(&text, std::exchange(gap, separator), item);
  return text;
}

template <typename... Parts>
std::string StrFormat(string_view format, Parts... parts) {
  std::string text = flowexec::TakeLiteral(&format);
  ((text += flowexec::TakeConversion(&format, parts), text += flowexec::TakeLiteral(&format)), ...);
  return text;
}

}  // namespace absl

namespace tensorflow {

using std::string;
using StringPiece = std::string_view;

namespace strings {
using absl::StrAppend;
using absl::StrCat;
}  // namespace strings

namespace str_util {
template <typename Items>
string Join(const Items& items, StringPiece separator) {
  return absl::StrJoin(items, separator);
}
}  // namespace str_util

}  // namespace tensorflow
