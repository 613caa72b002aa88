// This header takes strings apart, for ops on text.
#pragma once

#include <algorithm>
#include <cstdarg>
#include <cstdlib>
#include <memory>
#include <vector>

#include "flowexec/cc/strings.h"

namespace absl {

inline bool StartsWith(string_view text, string_view prefix) {
  return text.substr(0, prefix.size()) == prefix;
}
inline bool EndsWith(string_view text, string_view suffix) {
  return text.size() >= suffix.size() && text.substr(text.size() - suffix.size()) == suffix;
}
template <typename Part>
bool StrContains(string_view text, const Part& part) {
  return text.find(part) != text.npos;
}

inline std::string AsciiStrToLower(string_view text) {
  std::string result(text);
  for (char& x : result) x += x >= 'A' && x <= 'Z' ? 'a' - 'A' : 0;
  return result;
}
inline std::string AsciiStrToUpper(string_view text) {
  std::string result(text);
  for (char& x : result) x -= x >= 'a' && x <= 'z' ? 'a' - 'A' : 0;
  return result;
}

inline void AsciiStrToLower(std::string* text) { *text = AsciiStrToLower(*text); }
inline void AsciiStrToUpper(std::string* text) { *text = AsciiStrToUpper(*text); }

struct SkipEmpty {
  bool operator()(string_view piece) const { return !piece.empty(); }
};
struct AllowEmpty {
  bool operator()(string_view) const { return true; }
};

struct ByAnyChar {
  explicit ByAnyChar(string_view characters) : characters(characters) {}
  std::string characters;
};

}  // namespace absl

namespace flowexec {

// Returns the position and length of the next separator. An empty separator matches between any two
// characters.
inline std::pair<size_t, size_t> Find(std::string_view text, size_t start, std::string_view word) {
  if (word.empty()) return {start + 1 < text.size() ? start + 1 : text.npos, 0};
  return {text.find(word, start), word.size()};
}
inline std::pair<size_t, size_t> Find(std::string_view text, size_t start, char character) {
  return {text.find(character, start), 1};
}
inline std::pair<size_t, size_t> Find(std::string_view text, size_t start,
                                      const absl::ByAnyChar& any) {
  if (any.characters.empty()) return Find(text, start, "");
  return {text.find_first_of(any.characters, start), 1};
}

// These are the pieces of a split text, which convert to any container of strings or of views.
struct Pieces {
  auto begin() const { return views.begin(); }
  auto end() const { return views.end(); }
  template <typename Container, typename = decltype(std::declval<Container>().clear()),
            typename = std::enable_if_t<
                std::is_constructible_v<typename Container::value_type, std::string_view>>>
  operator Container() const {
    return Container(begin(), end());
  }

  std::vector<std::string_view> views;
  std::shared_ptr<std::string> owner;  // This keeps the text alive if it was a temporary.
};

}  // namespace flowexec

namespace absl {

template <typename Text, typename Separator, typename Filter = AllowEmpty>
flowexec::Pieces StrSplit(Text&& given, const Separator& separator, Filter is_kept = {}) {
  flowexec::Pieces pieces;
  string_view text = given;
  if constexpr (std::is_base_of_v<std::string, Text>) {
    text = *(pieces.owner = std::make_shared<std::string>(given));
  }
  for (size_t start = 0;;) {
    const auto [stop, length] = flowexec::Find(text, start, separator);
    const string_view piece = text.substr(start, stop - start);
    if (is_kept(piece)) pieces.views.push_back(piece);
    if (stop == text.npos) return pieces;
    start = stop + length;
  }
}

}  // namespace absl

namespace tensorflow {

namespace str_util {

using absl::AllowEmpty;
using absl::EndsWith;
using absl::SkipEmpty;
using absl::StartsWith;
using absl::StrContains;
inline string Lowercase(StringPiece text) { return absl::AsciiStrToLower(text); }
inline string Uppercase(StringPiece text) { return absl::AsciiStrToUpper(text); }

// Splits `text` at each of the characters in `separators`. An empty text has no pieces.
template <typename Filter = AllowEmpty>
std::vector<string> Split(StringPiece text, StringPiece separators, Filter is_kept = {}) {
  if (text.empty()) return {};
  return absl::StrSplit(text, absl::ByAnyChar(separators), is_kept);
}
template <typename Filter = AllowEmpty>
std::vector<string> Split(StringPiece text, char separator, Filter is_kept = {}) {
  return Split(text, StringPiece(&separator, 1), is_kept);
}

}  // namespace str_util

namespace strings {

__attribute__((format(printf, 1, 2))) inline string Printf(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  char* text;
  const int size = vasprintf(&text, format, arguments);
  va_end(arguments);
  if (size < 0) throw std::bad_alloc();
  return {std::unique_ptr<char, void (*)(void*)>(text, std::free).get(), static_cast<size_t>(size)};
}

}  // namespace strings

}  // namespace tensorflow
