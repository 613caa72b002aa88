// This header has the shape of a tensor, and the partial shape of an attr, which may lack sizes.
#pragma once

#include <initializer_list>
#include <iterator>

#include "flowexec/cc/checks.h"
#include "flowexec/cc/span.h"
#include "flowexec/cc/types.h"

namespace flowexec {

// This holds the sizes of a shape. The usual ranks need no allocation, which would slow a small
// call.
class Sizes {
 public:
  size_t size() const { return count_; }
  const int64_t* data() const { return count_ <= kNear ? near_ : far_.data(); }
  const int64_t* begin() const { return data(); }
  const int64_t* end() const { return data() + count_; }
  int64_t operator[](size_t axis) const { return data()[axis]; }
  bool operator==(const Sizes& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }
  void push_back(int64_t size) {
    if (count_ == kNear) far_.assign(near_, near_ + kNear);
    if (count_ < kNear) near_[count_] = size;
    if (count_++ >= kNear) far_.push_back(size);
  }

  // There is no move constructor, since a move would leave the count without its sizes.
  Sizes() = default;
  Sizes(const Sizes&) = default;
  Sizes& operator=(const Sizes&) = default;

 private:
  static constexpr size_t kNear = 5;
  size_t count_ = 0;
  int64_t near_[kNear] = {};
  std::vector<int64_t> far_;
};

}  // namespace flowexec

namespace tensorflow {

class Tensor;

struct TensorShapeDim {
  int64 size;
};

class TensorShape {
 public:
  struct Iterator {
    const int64* size;
    TensorShapeDim operator*() const { return {*size}; }
    void operator++() { ++size; }
    bool operator!=(Iterator other) const { return size != other.size; }
  };

  TensorShape() = default;
  TensorShape(std::initializer_list<int64> sizes) { AddDims(sizes); }
  template <typename Sizes, typename = decltype(int64(*std::begin(std::declval<const Sizes&>())))>
  explicit TensorShape(const Sizes& sizes) {
    AddDims(sizes);
  }
  static Status BuildTensorShape(absl::Span<const int64> sizes, TensorShape* result) {
    TensorShape shape;
    for (int64 size : sizes) TF_RETURN_IF_ERROR(shape.AddDimWithStatus(size));
    *result = std::move(shape);
    return OkStatus();
  }

  int dims() const { return static_cast<int>(sizes_.size()); }
  int64 dim_size(int axis) const { return sizes_[Checked(axis, dims())]; }
  std::vector<int64> dim_sizes() const { return {sizes_.begin(), sizes_.end()}; }
  Iterator begin() const { return {sizes_.data()}; }
  Iterator end() const { return {sizes_.data() + dims()}; }
  int64 num_elements() const { return count_; }
  bool IsSameSize(const TensorShape& other) const { return sizes_ == other.sizes_; }
  bool operator==(const TensorShape& other) const { return IsSameSize(other); }
  bool operator!=(const TensorShape& other) const { return !IsSameSize(other); }
  string DebugString() const { return "[" + absl::StrJoin(sizes_, ",") + "]"; }
  string ShortDebugString() const { return DebugString(); }
  friend std::ostream& operator<<(std::ostream& out, const TensorShape& shape) {
    return out << shape.DebugString();
  }

  Status AddDimWithStatus(int64 size) {
    if (TryAddDim(size)) return OkStatus();
    return errors::InvalidArgument("shape ", *this, " cannot gain an axis of size ", size);
  }
  void AddDim(int64 size) {
    if (!TryAddDim(size)) flowexec::Require(AddDimWithStatus(size));
  }
  void AppendShape(const TensorShape& other) { Splice(dims(), dims(), other.dim_sizes()); }
  void InsertDim(int axis, int64 size) { Splice(axis, axis, {size}); }
  void set_dim(int axis, int64 size) { Splice(Checked(axis, dims()), axis + 1, {size}); }
  void RemoveDim(int axis) { Splice(Checked(axis, dims()), axis + 1, {}); }
  void RemoveLastDims(int count) { Splice(dims() - count, dims(), {}); }
  // A negative end counts from one past the last axis, so that -1 includes all remaining axes.
  void RemoveDimRange(int begin, int end) {
    begin += begin < 0 ? dims() + 1 : 0;
    Splice(begin, std::max(begin, end < 0 ? dims() + end + 1 : end), {});
  }
  void Clear() { *this = {}; }
  static constexpr int MaxDimensions() { return FX_MAX_RANK; }

#ifdef FX_WITH_EIGEN
  template <int kRank, typename Index = Eigen::Index>
  Eigen::DSizes<Index, kRank> AsEigenDSizes() const {
    CHECK_EQ(dims(), kRank);
    return AsEigenDSizesWithPadding<kRank, Index>();
  }
  // Axes of size 1 are added at the end.
  template <int kRank, typename Index = Eigen::Index>
  Eigen::DSizes<Index, kRank> AsEigenDSizesWithPadding() const {
    CHECK_LE(dims(), kRank);
    Eigen::DSizes<Index, kRank> sizes;
    for (int axis = 0; axis < kRank; ++axis) sizes[axis] = axis < dims() ? sizes_[axis] : 1;
    return sizes;
  }
#endif

 private:
  friend class Tensor;

  bool TryAddDim(int64 size) {
    int64 count;
    if (size < 0 || __builtin_mul_overflow(count_, size, &count)) return false;
    sizes_.push_back(size);
    count_ = count;
    return true;
  }

  template <typename Sizes>
  void AddDims(const Sizes& sizes) {
    for (auto size : sizes) AddDim(size);
  }

  void Splice(int begin, int end, const std::vector<int64>& middle) {
    TensorShape result;
    for (int axis = 0; axis < Checked(begin, end + 1); ++axis) result.AddDim(dim_size(axis));
    result.AddDims(middle);
    for (int axis = Checked(end, dims() + 1); axis < dims(); ++axis) result.AddDim(sizes_[axis]);
    *this = std::move(result);
  }

  int Checked(int axis, int limit) const {
    if (axis < 0 || axis >= limit) {
      flowexec::Fail(TF_OUT_OF_RANGE, "shape ", DebugString(), " has no axis ", axis);
    }
    return axis;
  }

  flowexec::Sizes sizes_;
  int64 count_ = 1;
};

// -1 stands for an unknown size or rank.
class PartialTensorShape {
 public:
  PartialTensorShape() = default;
  explicit PartialTensorShape(absl::Span<const int64> sizes)
      : sizes_(std::in_place, sizes.begin(), sizes.end()) {}
  PartialTensorShape(std::initializer_list<int64> sizes) : sizes_(sizes) {}
  PartialTensorShape(const TensorShape& shape) : sizes_(shape.dim_sizes()) {}

  bool unknown_rank() const { return !sizes_; }
  int dims() const { return sizes_ ? static_cast<int>(sizes_->size()) : -1; }
  int64 dim_size(int axis) const { return sizes_ ? sizes_->at(axis) : -1; }
  bool IsFullyDefined() const { return sizes_ && !std::count(sizes_->begin(), sizes_->end(), -1); }
  int64 num_elements() const { return IsFullyDefined() ? TensorShape(*sizes_).num_elements() : -1; }
  std::vector<int64> dim_sizes() const { return sizes_.value_or(std::vector<int64>()); }
  bool AsTensorShape(TensorShape* result) const {
    if (IsFullyDefined()) *result = TensorShape(*sizes_);
    return IsFullyDefined();
  }
  bool IsCompatibleWith(const PartialTensorShape& other) const {
    const auto agree = [](int64 a, int64 b) { return a == b || a < 0 || b < 0; };
    return !sizes_ || !other.sizes_ ||
           std::equal(sizes_->begin(), sizes_->end(), other.sizes_->begin(), other.sizes_->end(),
                      agree);
  }
  string DebugString() const {
    std::vector<string> words;
    for (int axis = 0; axis < dims(); ++axis) {
      words.push_back(dim_size(axis) < 0 ? "?" : std::to_string(dim_size(axis)));
    }
    return sizes_ ? "[" + absl::StrJoin(words, ",") + "]" : "<unknown>";
  }

 private:
  std::optional<std::vector<int64>> sizes_;
};

struct TensorShapeUtils {
  static bool IsScalar(const TensorShape& shape) { return shape.dims() == 0; }
  static bool IsVector(const TensorShape& shape) { return shape.dims() == 1; }
  static bool IsMatrix(const TensorShape& shape) { return shape.dims() == 2; }
  static bool IsVectorOrHigher(const TensorShape& shape) { return shape.dims() >= 1; }
  static bool IsMatrixOrHigher(const TensorShape& shape) { return shape.dims() >= 2; }
  static bool IsSquareMatrix(const TensorShape& shape) {
    return IsMatrix(shape) && shape.dim_size(0) == shape.dim_size(1);
  }
  static bool StartsWith(const TensorShape& shape, const TensorShape& prefix) {
    const auto &whole = shape.dim_sizes(), &part = prefix.dim_sizes();
    return part.size() <= whole.size() && std::equal(part.begin(), part.end(), whole.begin());
  }
  static bool EndsWith(const TensorShape& shape, const TensorShape& suffix) {
    const auto &whole = shape.dim_sizes(), &part = suffix.dim_sizes();
    return part.size() <= whole.size() && std::equal(part.rbegin(), part.rend(), whole.rbegin());
  }
  template <typename Int>
  static Status MakeShape(const Int* sizes, int64 rank, TensorShape* result) {
    return TensorShape::BuildTensorShape(std::vector<int64>(sizes, sizes + rank), result);
  }
  template <typename Sizes>
  static Status MakeShape(const Sizes& sizes, TensorShape* result) {
    return MakeShape(sizes.data(), sizes.size(), result);
  }
  static Status MakeShape(const Tensor& sizes, TensorShape* result);
};

}  // namespace tensorflow
