// Typed access to a tensor's elements, where TensorFlow has an Eigen TensorMap.
#pragma once

#include <tuple>

#include "flowexec/cc/tensor_shape.h"

namespace flowexec {

// Indexes are checked, so a stray one fails the step. Loop over data() where that costs too much.
template <typename T, int kRank>
class TensorView {
 public:
  using Scalar = T;
  using Index = Eigen::Index;
  using Dimensions = std::array<Index, kRank>;
  static constexpr int NumDimensions = kRank;

  TensorView(T* data, const Dimensions& sizes) : data_(data), sizes_(sizes) {
    for (Index size : sizes) size_ *= size;
  }
  template <typename... Sizes, typename = std::enable_if_t<(std::is_integral_v<Sizes> && ...)>>
  explicit TensorView(T* data, Sizes... sizes)
      : TensorView(data, Dimensions{static_cast<Index>(sizes)...}) {
    static_assert(sizeof...(sizes) == kRank, "wrong number of sizes");
  }
  template <typename Mutable, typename = std::enable_if_t<std::is_same_v<const Mutable, T>>>
  TensorView(const TensorView<Mutable, kRank>& other)
      : TensorView(other.data(), other.dimensions()) {}
  TensorView(const TensorView&) = default;
  // In Eigen this copies the elements. Rebinding the view instead would be silently wrong.
  TensorView& operator=(const TensorView& other) { return Assign(other); }
  template <typename Other>
  TensorView& operator=(const TensorView<Other, kRank>& other) {
    return Assign(other);
  }

  T* data() const { return data_; }
  Index size() const { return size_; }
  Index rank() const { return kRank; }
  Index dimension(size_t axis) const { return sizes_.at(axis); }
  const Dimensions& dimensions() const { return sizes_; }

  // One index for each axis, or a single one into all the elements.
  template <typename... Indexes>
  T& operator()(Indexes... indexes) const {
    static_assert(sizeof...(indexes) == kRank || sizeof...(indexes) == 1,
                  "wrong number of indexes");
    if constexpr (sizeof...(indexes) == 1) {
      return data_[Checked(static_cast<Index>(indexes)..., size_)];
    } else {
      Index offset = 0;
      [[maybe_unused]] const Index* size = sizes_.data();
      ((offset = offset * *size + Checked(static_cast<Index>(indexes), *size), ++size), ...);
      return data_[offset];
    }
  }
  template <typename Int, size_t kCount>
  T& operator()(const std::array<Int, kCount>& indexes) const {
    return std::apply(*this, indexes);
  }
  T& operator[](Index index) const { return (*this)(index); }

  const TensorView& setConstant(const T& value) const {
    std::fill_n(data_, size_, value);
    return *this;
  }
  const TensorView& setZero() const { return setConstant(T(0)); }

 private:
  static Index Checked(Index index, Index size) {
    if (TF_PREDICT_FALSE(index < 0 || index >= size)) {
      Fail(TF_OUT_OF_RANGE, "there is no element ", index, " among a tensor's ", size);
    }
    return index;
  }

  template <typename Other>
  TensorView& Assign(const TensorView<Other, kRank>& other) {
    if (other.dimensions() != sizes_) Fail(TF_INTERNAL, "assigned between tensors of two shapes");
    std::copy_n(other.data(), size_, data_);
    return *this;
  }

  T* data_;
  Dimensions sizes_;
  Index size_ = 1;
};

}  // namespace flowexec

namespace tensorflow {

template <typename T, int kRank = 1, typename Index = Eigen::Index>
struct TTypes {
  using Tensor = flowexec::TensorView<T, kRank>;
  using ConstTensor = flowexec::TensorView<const T, kRank>;
  using Scalar = flowexec::TensorView<T, 0>;
  using ConstScalar = flowexec::TensorView<const T, 0>;
  using Flat = flowexec::TensorView<T, 1>;
  using ConstFlat = flowexec::TensorView<const T, 1>;
  using UnalignedFlat = Flat;
  using UnalignedConstFlat = ConstFlat;
  using Vec = Flat;
  using ConstVec = ConstFlat;
  using Matrix = flowexec::TensorView<T, 2>;
  using ConstMatrix = flowexec::TensorView<const T, 2>;
};

}  // namespace tensorflow
