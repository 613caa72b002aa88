// This header has Tensor: a dtype and a shape over a shared buffer. A copy shares the elements.
#pragma once

#include "flowexec/cc/allocator.h"
#include "flowexec/cc/tensor_types.h"

namespace flowexec {

// This wraps a handle for a Tensor to take over, so that the Tensor can be constructed in place.
struct Adopted {
  TF_Tensor* handle;
};

}  // namespace flowexec

// The runtime is C, so it handles the elements of a tensor of strings through these.
extern "C" const FX_StringType* FX_Strings() {
  using Text = tensorflow::tstring;
  static constexpr FX_StringType type = {
      sizeof(Text),
      [](void* strings, size_t count) {
        std::uninitialized_default_construct_n(static_cast<Text*>(strings), count);
      },
      [](void* strings, size_t count) { std::destroy_n(static_cast<Text*>(strings), count); },
      [](void* strings, int64_t index, TF_StringView text) {
        try {
          static_cast<Text*>(strings)[index].assign(text.data, text.len);
          return true;
        } catch (const std::bad_alloc&) {
          return false;
        }
      },
      [](const void* strings, int64_t index) {
        const Text& text = static_cast<const Text*>(strings)[index];
        return TF_StringView{text.data(), text.size()};
      },
  };
  return &type;
}

namespace tensorflow {

class Tensor {
 public:
  Tensor() : Tensor(DT_FLOAT) {}
  explicit Tensor(DataType dtype) : dtype_(dtype), shape_({0}) {}
  Tensor(DataType dtype, const TensorShape& shape) {
    flowexec::Require(BuildTensor(dtype, shape, this));
  }
  Tensor(Allocator*, DataType dtype, const TensorShape& shape) : Tensor(dtype, shape) {}
  // These construct a scalar.
  explicit Tensor(const char* text) : Tensor(tstring(text)) {}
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
    flowexec::CStatus status;  // A status is allocated only after a failure.
    allocate(status);
    return status.Import();
  }

  DataType dtype() const { return dtype_; }
  const TensorShape& shape() const { return shape_; }
  int dims() const { return shape_.dims(); }
  int64 dim_size(int axis) const { return shape_.dim_size(axis); }
  int64 NumElements() const { return shape_.num_elements(); }
  size_t TotalBytes() const { return NumElements() * ElementSize(dtype_); }
  size_t AllocatedBytes() const { return TotalBytes(); }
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
  // Returns the first `most` elements as text, or all of them if `most` is negative. Each axis but
  // the first is in brackets.
  string SummarizeValue(int64 most) const {
    const int64 shown = std::min<uint64>(most, NumElements());
    std::ostringstream text;
    for (int64 index = 0; index < shown; ++index) {
      const int opened = AxesStartingAt(index);
      text << string(opened, '[') << (index && !opened ? " " : "");
#define FX_SHOW(type, CONSTANT) \
  if (dtype_ == DT_##CONSTANT) text << flowexec::Printable(static_cast<type*>(data())[index]);
      FX_FOR_EACH_TYPE(FX_SHOW)
#undef FX_SHOW
      const int closed = AxesStartingAt(index + 1);
      if (index + 1 == shown && dims() > 1 && !closed) text << "...";
      text << string(index + 1 < shown ? closed : std::max(dims() - 1, 0), ']');
    }
    return text.str() + (shown < NumElements() ? "..." : "");
  }
  string DeviceSafeDebugString() const { return DebugString(); }

  // Shares the buffer of `other` under `shape`. Returns false if the numbers of elements differ.
  bool CopyFrom(const Tensor& other, const TensorShape& shape) {
    return BitcastFrom(other, other.dtype_, shape).ok();
  }

  Status BitcastFrom(const Tensor& other, DataType dtype, TensorShape shape) {
    size_t bytes;
    if (__builtin_mul_overflow(shape.num_elements(), ElementSize(dtype), &bytes) ||
        bytes != other.TotalBytes() || (dtype == DT_STRING) != (other.dtype_ == DT_STRING)) {
      return errors::InvalidArgument("cannot read ", other.DebugString(), " as ",
                                     DataTypeString(dtype), shape);
    }
    *this = other;
    dtype_ = dtype;
    shape_ = std::move(shape);
    return OkStatus();
  }

  // Returns the rows from `start` up to `stop`, in the same memory. As on TensorFlow, they need not
  // be aligned.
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
#define FX_VIEWS(qualifier)                                                                    \
  template <typename T, size_t kRank>                                                          \
  auto shaped(absl::Span<const int64> sizes) qualifier {                                       \
    return View<qualifier T, kRank>(sizes);                                                    \
  }                                                                                            \
  template <typename T, size_t kRank>                                                          \
  auto unaligned_shaped(absl::Span<const int64> sizes) qualifier {                             \
    return View<qualifier T, kRank, false>(sizes);                                             \
  }                                                                                            \
  template <typename T, size_t kRank>                                                          \
  auto bit_casted_shaped(absl::Span<const int64> sizes) qualifier {                            \
    return ReadAs<T>(TensorShape(sizes)).template View<qualifier T, kRank>(sizes);             \
  }                                                                                            \
  template <typename T, size_t kRank>                                                          \
  auto tensor() qualifier { return shaped<T, kRank>(shape_.sizes_); }                          \
  template <typename T, size_t kRank>                                                          \
  auto bit_casted_tensor() qualifier { return bit_casted_shaped<T, kRank>(shape_.sizes_); }    \
  template <typename T>                                                                        \
  auto vec() qualifier { return tensor<T, 1>(); }                                              \
  template <typename T>                                                                        \
  auto matrix() qualifier { return tensor<T, 2>(); }                                           \
  template <typename T>                                                                        \
  auto scalar() qualifier {                                                                    \
    return flowexec::ScalarView<qualifier T>(View<qualifier T, 0, false>({}).data());          \
  }                                                                                            \
  template <typename T>                                                                        \
  auto flat() qualifier { return Flat<qualifier T, true>(); }                                  \
  template <typename T>                                                                        \
  auto unaligned_flat() qualifier { return Flat<qualifier T, false>(); }                       \
  template <typename T, size_t kRank = 2>                                                      \
  auto flat_inner_dims() qualifier { return shaped<T, kRank>(Folded(kRank, dims() - kRank)); } \
  template <typename T, size_t kRank = 2>                                                      \
  auto flat_outer_dims() qualifier { return shaped<T, kRank>(Folded(kRank, 0)); }              \
  template <typename T, size_t kRank = 3>                                                      \
  auto flat_inner_outer_dims(int64 begin) qualifier {                                          \
    return shaped<T, kRank>(Folded(kRank, begin));                                             \
  }
  FX_VIEWS()
  FX_VIEWS(const)
#undef FX_VIEWS

  // These convert to and from the C API. Adopt takes ownership of its handle, and the caller must
  // delete the handle that NewHandle returns.
  static Tensor Adopt(TF_Tensor* handle) { return Tensor(flowexec::Adopted{handle}); }
  explicit Tensor(flowexec::Adopted adopted)
      : dtype_(static_cast<DataType>(TF_TensorType(adopted.handle))),
        buffer_(adopted.handle, TF_DeleteTensor) {
    for (int axis = 0, rank = TF_NumDims(adopted.handle); axis < rank; ++axis) {
      shape_.AddDim(TF_Dim(adopted.handle, axis));
    }
  }

  // Returns the tensor's own handle, or null if that no longer has this tensor's dtype and shape.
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

  static size_t ElementSize(DataType dtype) {
    return dtype == DT_STRING ? sizeof(tstring) : DataTypeSize(dtype);
  }

  // Returns how many trailing axes, not counting the first axis, are at index 0 at this element.
  int AxesStartingAt(int64 index) const {
    int axis = dims() - 1;
    for (; axis > 0 && index % dim_size(axis) == 0; --axis) index /= dim_size(axis);
    return std::max(dims() - 1 - axis, 0);
  }

  template <typename T>
  Tensor ReadAs(const TensorShape& shape) const {
    Tensor result;
    flowexec::Require(result.BitcastFrom(*this, DataTypeToEnum<T>::value, shape));
    return result;
  }

  template <typename T, bool kIsAligned>
  T* Elements() const {
    constexpr DataType wanted = DataTypeToEnum<T>::value;
    if (dtype_ != wanted) {
      flowexec::Fail(TF_INTERNAL, "a tensor of ", DataTypeString(dtype_), " was read as ",
                     DataTypeString(wanted));
    }
    void* const elements = data();
    if (kIsAligned && wanted != DT_STRING && NumElements() > 1 &&
        reinterpret_cast<uintptr_t>(elements) % flowexec::kViewAlignment) {
      flowexec::Fail(TF_INTERNAL, "a slice that is not aligned needs unaligned_flat, or a DeepCopy");
    }
    return static_cast<T*>(elements);
  }

  template <typename T, bool kIsAligned>
  flowexec::TensorView<T, 1, Eigen::Index, kIsAligned> Flat() const {
    return {Elements<T, kIsAligned>(), std::array<Eigen::Index, 1>{NumElements()}};
  }

  template <typename T, size_t kRank, bool kIsAligned = true>
  flowexec::TensorView<T, kRank, Eigen::Index, kIsAligned> View(
      absl::Span<const int64> sizes) const {
    const TensorShape shape(sizes);
    if (sizes.size() != kRank || shape.num_elements() != NumElements()) {
      flowexec::Fail(TF_INTERNAL, "a tensor of shape ", shape_, " was read as one of rank ", kRank,
                     shape == shape_ ? "" : " and shape " + shape.DebugString());
    }
    std::array<Eigen::Index, kRank> fixed{};
    if constexpr (kRank > 0) std::copy_n(sizes.begin(), kRank, fixed.begin());
    return {Elements<T, kIsAligned>(), fixed};
  }

  // Returns the sizes of `rank` axes from `begin` on. Axes outside that range are merged into the
  // first or the last, and missing axes have size 1.
  std::vector<int64> Folded(int rank, int begin) const {
    std::vector<int64> sizes(rank, 1);
    for (int axis = 0; axis < dims(); ++axis) {
      sizes.at(std::clamp(axis - begin, 0, rank - 1)) *= dim_size(axis);
    }
    return sizes;
  }

  DataType dtype_;
  TensorShape shape_;
  std::shared_ptr<TF_Tensor> buffer_;
};

inline Status TensorShapeUtils::MakeShape(const Tensor& sizes, TensorShape* result) {
  if (sizes.dims() != 1 || (sizes.dtype() != DT_INT32 && sizes.dtype() != DT_INT64)) {
    return errors::InvalidArgument("a shape is a vector of int32 or int64: ", sizes.DebugString());
  }
  const int64 rank = sizes.NumElements();
  if (sizes.dtype() == DT_INT32) return MakeShape(static_cast<int32*>(sizes.data()), rank, result);
  return MakeShape(static_cast<int64*>(sizes.data()), rank, result);
}

namespace tensor {

inline Status MakeShape(const Tensor& sizes, TensorShape* result) {
  return TensorShapeUtils::MakeShape(sizes, result);
}

inline Tensor DeepCopy(const Tensor& source) {
  Tensor copy(source.dtype(), source.shape());
  if (source.dtype() == DT_STRING) {
    std::copy_n(static_cast<const tstring*>(source.data()), source.NumElements(),
                static_cast<tstring*>(copy.data()));
  } else {
    source.tensor_data().copy(static_cast<char*>(copy.data()), source.TotalBytes());
  }
  return copy;
}

}  // namespace tensor

}  // namespace tensorflow
