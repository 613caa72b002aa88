// The namespace Eigen. The real one takes seconds to compile, and most ops use only a few of its
// names, as tags, element types and indexes. So a build has the real one only if it needs more.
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
// By its plain path, this would be our own header, which leads here.
#include <Eigen/../unsupported/Eigen/CXX11/Tensor>
#pragma pop_macro("EIGEN_USE_GPU")

#if !EIGEN_VERSION_AT_LEAST(3, 4, 0)
#error "flowexec needs Eigen 3.4 or later"
#endif

// The two kinds of build have other types under the same names, so a library cannot mix them.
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

// What CUDA's headers call a cudaStream_t points to this.
struct CUstream_st;

namespace Eigen {
// Enough for a GPU kernel to compile. It is never run, so nothing defines these.
struct GpuDevice {
  CUstream_st* const& stream() const;
  bool ok() const;
};
}  // namespace Eigen
