// This header converts the indexes of an element to its offset in a dense tensor.
#pragma once

#include "flowexec/cc/tensor_shape.h"

namespace flowexec {

inline Eigen::Index CheckedIndex(Eigen::Index index, Eigen::Index size) {
  if (TF_PREDICT_FALSE(index < 0 || index >= size)) {
    Fail(TF_OUT_OF_RANGE, "there is no element ", index, " among a tensor's ", size);
  }
  return index;
}

// Returns an element's offset, given an index for each axis or one index into all the elements.
template <int kRank, typename View, typename... Indexes>
Eigen::Index OffsetOf([[maybe_unused]] const View& view, Indexes... indexes) {
  static_assert(sizeof...(indexes) == kRank || sizeof...(indexes) == 1, "wrong number of indexes");
  if constexpr (sizeof...(indexes) == 1) {
    return CheckedIndex(static_cast<Eigen::Index>(indexes)..., view.size());
  } else {
    Eigen::Index offset = 0;
    [[maybe_unused]] Eigen::Index axis = 0, size = 0;
    ((size = view.dimensions()[axis++],
      offset = offset * size + CheckedIndex(static_cast<Eigen::Index>(indexes), size)),
     ...);
    return offset;
  }
}

}  // namespace flowexec
