// Tensor: a dtype and a shape over a shared buffer. Copying one copies no elements.
#pragma once

#include "flowexec/cc/tensor_view.h"

namespace flowexec {

// A handle for a Tensor to take over, so that one can be constructed in place.
struct Adopted {
  TF_Tensor* handle;
};

}  // namespace flowexec

namespace tensorflow {

class Tensor {
 public:
  Tensor() : Tensor(DT_FLOAT) {}
  explicit Tensor(DataType dtype) : dtype_(dtype), shape_({0}) {}
  Tensor(DataType dtype, const TensorShape& shape) {
    flowexec::Require(BuildTensor(dtype, shape, this));
  }
  // A scalar.
  template <typename T, typename = decltype(DataTypeToEnum<T>::value)>
  explicit Tensor(T value) : Tensor(DataTypeToEnum<T>::value, {}) {
    scalar<T>()() = value;
  }

  static Status BuildTensor(DataType dtype, const TensorShape& shape, Tensor* result) {
    const auto allocate = [&](TF_Status* status) {
      TF_Tensor* handle = FX_AllocateTensor(static_cast<TF_DataType>(dtype), shape.sizes_.data(),
                                            shape.dims(), status);
      if (handle) result->Take(handle, dtype, shape);
      return handle;
    };
    if (allocate(nullptr)) return OkStatus();
    flowexec::CStatus status;  // Only a failure pays for one.
    allocate(status);
    return status.Import();
  }

  DataType dtype() const { return dtype_; }
  const TensorShape& shape() const { return shape_; }
  int dims() const { return shape_.dims(); }
  int64 dim_size(int axis) const { return shape_.dim_size(axis); }
  int64 NumElements() const { return shape_.num_elements(); }
  size_t TotalBytes() const { return NumElements() * DataTypeSize(dtype_); }
  bool IsSameSize(const Tensor& other) const { return shape_ == other.shape_; }
  bool IsInitialized() const { return true; }
  bool IsAligned() const { return !buffer_ || TF_TensorIsAligned(buffer_.get()); }
  bool SharesBufferWith(const Tensor& other) const {
    return buffer_ && other.buffer_ && FX_HaveOneBuffer(buffer_.get(), other.buffer_.get());
  }
  // The runtime is asked each time, as it may have to copy another call's output first.
  void* data() const { return buffer_ ? TF_TensorData(buffer_.get()) : nullptr; }
  StringPiece tensor_data() const { return {static_cast<const char*>(data()), TotalBytes()}; }
  string DebugString() const {
    return absl::StrCat("Tensor<type: ", DataTypeString(dtype_), " shape: ", shape_, ">");
  }

  // Shares the buffer of `other` under `shape`. False if that has another number of elements.
  bool CopyFrom(const Tensor& other, const TensorShape& shape) {
    return BitcastFrom(other, other.dtype_, shape).ok();
  }

  Status BitcastFrom(const Tensor& other, DataType dtype, TensorShape shape) {
    size_t bytes;
    if (__builtin_mul_overflow(shape.num_elements(), DataTypeSize(dtype), &bytes) ||
        bytes != other.TotalBytes()) {
      return errors::InvalidArgument("cannot read ", other.DebugString(), " as ",
                                     DataTypeString(dtype), shape);
    }
    *this = other;
    dtype_ = dtype;
    shape_ = std::move(shape);
    return OkStatus();
  }

  // Rows `start` up to `stop`, in the same memory. As on TensorFlow, they need not be aligned.
  Tensor Slice(int64 start, int64 stop) const {
    const int64 rows = dim_size(0);
    if (start < 0 || start > stop || stop > rows) {
      flowexec::Fail(TF_OUT_OF_RANGE, "shape ", shape_, " has no rows from ", start, " to ", stop);
    }
    if (stop - start == rows) return *this;
    Tensor part = *this;
    if (const int64 row = NumElements() / rows; buffer_) {
      const auto dtype = static_cast<TF_DataType>(dtype_);
      part.buffer_.reset(FX_SliceTensor(buffer_.get(), dtype, start * row, (stop - start) * row),
                         TF_DeleteTensor);
    }
    part.shape_.set_dim(0, stop - start);
    return part;
  }
  Tensor SubSlice(int64 row) const {
    Tensor part = Slice(row, row + 1);
    part.shape_.RemoveDim(0);
    return part;
  }

  // Each view comes in a mutable and a const form. One of the wrong type or rank fails the step.
#define FX_VIEWS(qualifier)                                                                  \
  template <typename T, size_t kRank>                                                        \
  auto shaped(absl::Span<const int64> sizes) qualifier {                                     \
    return View<qualifier T, kRank>(std::vector<int64>(sizes.begin(), sizes.end()));         \
  }                                                                                          \
  template <typename T, size_t kRank>                                                        \
  auto tensor() qualifier { return View<qualifier T, kRank>(shape_.dim_sizes()); }           \
  template <typename T>                                                                      \
  auto vec() qualifier { return tensor<T, 1>(); }                                            \
  template <typename T>                                                                      \
  auto matrix() qualifier { return tensor<T, 2>(); }                                         \
  template <typename T>                                                                      \
  auto scalar() qualifier { return View<qualifier T, 0>({}); }                               \
  template <typename T>                                                                      \
  auto flat() qualifier {                                                                    \
    return flowexec::TensorView<qualifier T, 1>(Elements<T>(), {NumElements()});             \
  }                                                                                          \
  template <typename T>                                                                      \
  auto unaligned_flat() qualifier { return flat<T>(); }                                      \
  template <typename T, size_t kRank = 2>                                                    \
  auto flat_inner_dims() qualifier { return View<qualifier T, kRank>(Folded(kRank, true)); } \
  template <typename T, size_t kRank = 2>                                                    \
  auto flat_outer_dims() qualifier { return View<qualifier T, kRank>(Folded(kRank, false)); }
  FX_VIEWS()
  FX_VIEWS(const)
#undef FX_VIEWS

  // To and from the C API. Adopt takes over the handle; the one from NewHandle must be deleted.
  static Tensor Adopt(TF_Tensor* handle) { return Tensor(flowexec::Adopted{handle}); }
  explicit Tensor(flowexec::Adopted adopted)
      : dtype_(static_cast<DataType>(TF_TensorType(adopted.handle))),
        buffer_(adopted.handle, TF_DeleteTensor) {
    for (int axis = 0, rank = TF_NumDims(adopted.handle); axis < rank; ++axis) {
      shape_.AddDim(TF_Dim(adopted.handle, axis));
    }
  }

  // Its own handle, if that still has this tensor's dtype and shape.
  const TF_Tensor* CurrentHandle() const {
    const TF_Tensor* handle = buffer_.get();
    bool fits = handle && TF_TensorType(handle) == static_cast<TF_DataType>(dtype_) &&
                TF_NumDims(handle) == dims();
    for (int axis = 0; fits && axis < dims(); ++axis) fits = TF_Dim(handle, axis) == dim_size(axis);
    return fits ? handle : nullptr;
  }

  TF_Tensor* NewHandle(TF_Status* status) const {
    const auto dtype = static_cast<TF_DataType>(dtype_);
    const int64* sizes = shape_.sizes_.data();
    if (!buffer_) return FX_AllocateTensor(dtype, sizes, dims(), status);
    TF_Tensor* handle = FX_ShareTensor(buffer_.get());
    TF_TensorBitcastFrom(handle, dtype, handle, sizes, dims(), status);
    return handle;
  }

 private:
  void Take(TF_Tensor* handle, DataType dtype, const TensorShape& shape) {
    buffer_.reset(handle, TF_DeleteTensor);
    dtype_ = dtype;
    shape_ = shape;
  }

  template <typename T>
  T* Elements() const {
    constexpr DataType wanted = DataTypeToEnum<T>::value;
    static_assert(wanted != DT_STRING, "a native kernel cannot be given a tensor of strings");
    if (dtype_ != wanted) {
      flowexec::Fail(TF_INTERNAL, "a tensor of ", DataTypeString(dtype_), " was read as ",
                     DataTypeString(wanted));
    }
    return static_cast<T*>(data());
  }

  template <typename T, size_t kRank>
  flowexec::TensorView<T, kRank> View(const std::vector<int64>& sizes) const {
    if (sizes.size() != kRank || TensorShape(sizes).num_elements() != NumElements()) {
      flowexec::Fail(
          TF_INTERNAL, "a tensor of shape ", shape_, " was read as one of rank ", kRank,
          sizes == shape_.dim_sizes() ? "" : " and shape " + TensorShape(sizes).DebugString());
    }
    std::array<Eigen::Index, kRank> fixed{};
    if constexpr (kRank > 0) std::copy_n(sizes.begin(), kRank, fixed.begin());
    return {Elements<T>(), fixed};
  }

  // The shape at `rank`: spare axes join the first or the last, and missing ones are 1 there.
  std::vector<int64> Folded(int rank, bool at_front) const {
    std::vector<int64> sizes(rank, 1);
    for (int axis = 0; axis < dims(); ++axis) {
      sizes.at(std::clamp(at_front ? axis + rank - dims() : axis, 0, rank - 1)) *= dim_size(axis);
    }
    return sizes;
  }

  DataType dtype_;
  TensorShape shape_;
  std::shared_ptr<TF_Tensor> buffer_;
};

namespace tensor {

inline Tensor DeepCopy(const Tensor& source) {
  Tensor copy(source.dtype(), source.shape());
  source.tensor_data().copy(static_cast<char*>(copy.data()), source.TotalBytes());
  return copy;
}

}  // namespace tensor

}  // namespace tensorflow
