// In a build without Eigen, this is the typed view of a tensor's elements.
#pragma once

#include <tuple>

#include "flowexec/cc/indexing.h"

namespace flowexec {

// Indexes are checked, so a bad one fails the step. Loop over data() where that costs too much.
template <typename T, int kRank>
class PlainView {
 public:
  using Scalar = T;
  using Index = Eigen::Index;
  using Dimensions = std::array<Index, kRank>;
  static constexpr int NumDimensions = kRank;

  PlainView(T* data, const Dimensions& sizes) : data_(data), sizes_(sizes) {
    for (Index size : sizes) size_ *= size;
  }
  template <typename... Sizes, typename = std::enable_if_t<(std::is_integral_v<Sizes> && ...)>>
  explicit PlainView(T* data, Sizes... sizes)
      : PlainView(data, Dimensions{static_cast<Index>(sizes)...}) {
    static_assert(sizeof...(sizes) == kRank, "wrong number of sizes");
  }
  template <typename Mutable, typename = std::enable_if_t<std::is_same_v<const Mutable, T>>>
  PlainView(const PlainView<Mutable, kRank>& other)
      : PlainView(other.data(), other.dimensions()) {}
  PlainView(const PlainView&) = default;
  // Assignment copies the elements, as in Eigen. Rebinding the view would be silently wrong.
  PlainView& operator=(const PlainView& other) { return Assign(other); }
  template <typename Other>
  PlainView& operator=(const PlainView<Other, kRank>& other) {
    return Assign(other);
  }

  T* data() const { return data_; }
  Index size() const { return size_; }
  Index rank() const { return kRank; }
  Index dimension(size_t axis) const { return sizes_.at(axis); }
  const Dimensions& dimensions() const { return sizes_; }

  template <typename... Indexes>
  T& operator()(Indexes... indexes) const {
    return data_[OffsetOf<kRank>(*this, indexes...)];
  }
  template <typename Int, size_t kCount>
  T& operator()(const std::array<Int, kCount>& indexes) const {
    return std::apply(*this, indexes);
  }
  // This overload takes indexes in braces.
  T& operator()(const Dimensions& indexes) const { return std::apply(*this, indexes); }
  T& operator[](Index index) const { return (*this)(index); }

  const PlainView& setConstant(const T& value) const {
    std::fill_n(data_, size_, value);
    return *this;
  }
  const PlainView& setZero() const { return setConstant(T()); }

 private:
  template <typename Other>
  PlainView& Assign(const PlainView<Other, kRank>& other) {
    if (other.dimensions() != sizes_) Fail(TF_INTERNAL, "assigned between tensors of two shapes");
    std::copy_n(other.data(), size_, data_);
    return *this;
  }

  T* data_;
  Dimensions sizes_;
  Index size_ = 1;
};

template <typename T, int kRank, typename Index = Eigen::Index, bool kIsAligned = true>
using TensorView = PlainView<T, kRank>;

template <typename T, typename Index = Eigen::Index, bool kIsAligned = true>
using ScalarView = PlainView<T, 0>;

inline constexpr size_t kViewAlignment = 1;

}  // namespace flowexec
