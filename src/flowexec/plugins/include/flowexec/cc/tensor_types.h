// This header has TTypes, which names the views of a tensor's elements.
#pragma once

#ifdef FX_WITH_EIGEN
#include "flowexec/cc/eigen_view.h"
#else
#include "flowexec/cc/plain_view.h"
#endif

namespace tensorflow {

template <typename T, int kRank = 1, typename Index = Eigen::Index>
struct TTypes {
#define FX_VIEWS(Name, rank)                                                 \
  using Name = flowexec::TensorView<T, rank, Index>;                         \
  using Const##Name = flowexec::TensorView<const T, rank, Index>;            \
  using Unaligned##Name = flowexec::TensorView<T, rank, Index, false>;       \
  using UnalignedConst##Name = flowexec::TensorView<const T, rank, Index, false>;
  FX_VIEWS(Tensor, kRank)
  FX_VIEWS(Flat, 1)
  FX_VIEWS(Vec, 1)
  FX_VIEWS(Matrix, 2)
#undef FX_VIEWS
  using Tensor32Bit = flowexec::TensorView<T, kRank, int>;
  using Scalar = flowexec::ScalarView<T, Index>;
  using ConstScalar = flowexec::ScalarView<const T, Index>;
  using UnalignedScalar = flowexec::ScalarView<T, Index, false>;
  using UnalignedConstScalar = flowexec::ScalarView<const T, Index, false>;
};

#ifdef FX_WITH_EIGEN

using Index32 = int;

template <typename Sizes>
Eigen::DSizes<Index32, Sizes::count> To32BitDims(const Sizes& sizes) {
  Eigen::DSizes<Index32, Sizes::count> result;
  for (int axis = 0; axis < Sizes::count; ++axis) result[axis] = static_cast<Index32>(sizes[axis]);
  return result;
}

template <typename View>
typename TTypes<typename View::Scalar, View::NumIndices>::Tensor32Bit To32Bit(View view) {
  CHECK_LE(view.size(), kint32max);
  return {view.data(), To32BitDims(view.dimensions())};
}

#endif

}  // namespace tensorflow
