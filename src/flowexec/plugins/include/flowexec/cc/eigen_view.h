// In a build with Eigen, a typed view of a tensor's elements is a TensorMap, as on TensorFlow.
#pragma once

#include <tuple>

#include "flowexec/cc/indexing.h"

namespace flowexec {

// Eigen does not check a tensor's indexes. This map does, so that a bad index fails the step, as it
// does without Eigen.
template <typename Map>
class CheckedMap : public Map {
 public:
  using Map::Map;
  using Map::operator=;
  CheckedMap(const Map& map) : Map(map) {}

  // An expression that has this as its operand must hold this type, and not the base.
  using Nested = CheckedMap;
  CheckedMap& derived() { return *this; }
  const CheckedMap& derived() const { return *this; }

  template <typename... Indexes>
  auto& operator()(Indexes... indexes) const {
    return this->data()[OffsetOf<Map::NumIndices>(*this, indexes...)];
  }
  template <typename Int, size_t kCount>
  auto& operator()(const std::array<Int, kCount>& indexes) const {
    return std::apply(*this, indexes);
  }
  // This overload takes indexes in braces.
  auto& operator()(const std::array<typename Map::Index, Map::NumIndices>& indexes) const {
    return std::apply(*this, indexes);
  }
  template <typename Int, int kCount>
  auto& operator()(const Eigen::DSizes<Int, kCount>& indexes) const {
    return (*this)(static_cast<const std::array<Int, kCount>&>(indexes));
  }
  auto& operator[](Eigen::Index index) const { return (*this)(index); }
};

template <typename T, int kRank, typename Index = Eigen::Index, bool kIsAligned = true>
using TensorView = CheckedMap<Eigen::TensorMap<Eigen::Tensor<T, kRank, Eigen::RowMajor, Index>,
                                               kIsAligned ? Eigen::Aligned : Eigen::Unaligned>>;

template <typename T, typename Index = Eigen::Index, bool kIsAligned = true>
using ScalarView =
    CheckedMap<Eigen::TensorMap<Eigen::TensorFixedSize<T, Eigen::Sizes<>, Eigen::RowMajor, Index>,
                                kIsAligned ? Eigen::Aligned : Eigen::Unaligned>>;

// Eigen's vector instructions would crash on an address that its type says is aligned, and is not.
inline constexpr size_t kViewAlignment = std::max(EIGEN_MAX_ALIGN_BYTES, 1);

}  // namespace flowexec

template <typename Base>
struct Eigen::internal::traits<flowexec::CheckedMap<Base>> : Eigen::internal::traits<Base> {};
