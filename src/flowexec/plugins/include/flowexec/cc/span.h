// This header has Span, a view of contiguous items, and Abseil's names for standard containers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <optional>
#include <stdexcept>
#include <type_traits>
#include <vector>

namespace absl {

using std::make_unique;
using std::nullopt;
using std::optional;

template <typename T, size_t kInline>
using InlinedVector = std::vector<T>;

template <typename T>
class Span {
 public:
  using value_type = std::remove_const_t<T>;
  using size_type = size_t;
  using difference_type = std::ptrdiff_t;
  using iterator = T*;
  using const_iterator = const T*;

  Span() = default;
  Span(T* first, size_t count) : first_(first), count_(count) {}
  // Use this only for a function's argument, since the list lasts only until that call returns.
  Span(const std::initializer_list<value_type>& items) : Span(items.begin(), items.size()) {}
  template <typename Items, typename Pointer = decltype(std::data(std::declval<Items&>())),
            typename = std::enable_if_t<std::is_convertible_v<Pointer, T*>>>
  Span(Items&& items) : Span(std::data(items), std::size(items)) {}

  T* data() const { return first_; }
  size_t size() const { return count_; }
  bool empty() const { return count_ == 0; }
  T* begin() const { return first_; }
  T* end() const { return first_ + count_; }
  T& front() const { return first_[0]; }
  T& back() const { return first_[count_ - 1]; }
  T& operator[](size_t index) const { return first_[index]; }
  T& at(size_t index) const { return subspan(index).first(1)[0]; }
  auto rbegin() const { return std::make_reverse_iterator(end()); }
  auto rend() const { return std::make_reverse_iterator(begin()); }

  Span first(size_t count) const { return {first_, Checked(count)}; }
  Span last(size_t count) const { return {end() - Checked(count), count}; }
  Span subspan(size_t start, size_t most = SIZE_MAX) const {
    return {first_ + Checked(start), std::min(most, count_ - start)};
  }
  void remove_prefix(size_t count) { *this = subspan(count); }
  void remove_suffix(size_t count) { count_ -= Checked(count); }

  friend bool operator==(Span a, Span b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }
  friend bool operator!=(Span a, Span b) { return !(a == b); }

 private:
  size_t Checked(size_t count) const {
    if (count > count_) throw std::out_of_range("a span has too few items");
    return count;
  }

  T* first_ = nullptr;
  size_t count_ = 0;
};

template <typename T>
Span<T> MakeSpan(T* first, size_t count) {
  return {first, count};
}
template <typename T>
Span<T> MakeSpan(T* first, T* end) {
  return {first, static_cast<size_t>(end - first)};
}
template <typename Items>
auto MakeSpan(Items& items) {
  return MakeSpan(std::data(items), std::size(items));
}
template <typename... Arguments>
auto MakeConstSpan(const Arguments&... arguments) {
  const auto span = MakeSpan(arguments...);
  return Span<const typename decltype(span)::value_type>(span);
}

}  // namespace absl

namespace tensorflow::gtl {
using absl::InlinedVector;
template <typename T>
using ArraySlice = absl::Span<const T>;
template <typename T>
using MutableArraySlice = absl::Span<T>;
}  // namespace tensorflow::gtl
