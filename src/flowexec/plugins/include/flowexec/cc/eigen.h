// This header provides the namespace Eigen. The real Eigen takes seconds to compile, and most ops
// use only a few of its names, as tags, element types and indexes. So a build uses the real one
// only if it needs more than those.
#pragma once

#include <array>
#include <cstddef>

#include "flowexec/extensions.h"

#ifdef FX_WITH_EIGEN

#ifndef EIGEN_USE_THREADS
#define EIGEN_USE_THREADS
#endif
// A source may define this for its GPU kernels, and Eigen would then ask for CUDA's headers.
#pragma push_macro("EIGEN_USE_GPU")
#undef EIGEN_USE_GPU
// The usual path of this header would find our own wrapper, which includes this file.
#include <Eigen/../unsupported/Eigen/CXX11/Tensor>
#pragma pop_macro("EIGEN_USE_GPU")

#if !EIGEN_VERSION_AT_LEAST(3, 4, 0)
#error "flowexec needs Eigen 3.4 or later"
#endif

// Builds with and without Eigen have different types of the same names, so a library cannot mix
// them.
namespace flowexec {
inline const bool kIsBuiltWithEigen = (FX_NoteEigenUse(true), true);
}

#else

#include "flowexec/cc/narrow_floats.h"

namespace Eigen {
using half = flowexec::NarrowFloat<10>;
using bfloat16 = flowexec::NarrowFloat<7>;
using Index = std::ptrdiff_t;
using DenseIndex = Index;
using std::array;
struct ThreadPoolDevice {};

template <typename T>
struct NumTraits : std::numeric_limits<T> {
  static constexpr T highest() { return std::numeric_limits<T>::max(); }
};
}  // namespace Eigen

namespace flowexec {
inline const bool kIsBuiltWithoutEigen = (FX_NoteEigenUse(false), true);
}

#endif

// CUDA's cudaStream_t is a pointer to this type.
struct CUstream_st;

namespace Eigen {
// These declarations let a GPU kernel compile. It is never run, so nothing defines them.
struct GpuDevice {
  CUstream_st* const& stream() const;
  bool ok() const;
};
}  // namespace Eigen
