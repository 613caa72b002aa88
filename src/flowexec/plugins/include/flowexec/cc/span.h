// A view of items that lie side by side, and the short vector that shapes are kept in.
#pragma once

#include <initializer_list>
#include <iterator>
#include <type_traits>
#include <vector>

namespace absl {

template <typename T, size_t kInline>
using InlinedVector = std::vector<T>;

template <typename T>
class Span {
 public:
  using value_type = std::remove_const_t<T>;

  Span() = default;
  Span(T* first, size_t count) : first_(first), count_(count) {}
  // For an argument only: the list lasts until the call has returned.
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

 private:
  T* first_ = nullptr;
  size_t count_ = 0;
};

template <typename T>
Span<T> MakeSpan(T* first, size_t count) {
  return {first, count};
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
}  // namespace tensorflow::gtl
