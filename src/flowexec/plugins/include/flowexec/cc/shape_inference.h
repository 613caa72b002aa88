// This header has a shape function's context. Handles are plain values, and keep named dimensions.
#pragma once

#include <deque>

#include "flowexec/cc/node_info.h"
#include "flowexec/cc/tensor.h"

namespace tensorflow::shape_inference {

class DimensionHandle {
 public:
  DimensionHandle() = default;
  // Returns whether the two dimensions are certain to be equal.
  bool SameHandle(DimensionHandle other) const {
    return code_ == other.code_ && code_ != FX_UNKNOWN;
  }

 private:
  friend class InferenceContext;
  friend struct DimensionOrConstant;
  explicit DimensionHandle(int64 code) : code_(code) {}
  int64 code_ = FX_UNKNOWN;
};

struct DimensionOrConstant : DimensionHandle {
  DimensionOrConstant(DimensionHandle dim) : DimensionHandle(dim) {}
  DimensionOrConstant(int64 size) : DimensionHandle(size) {
    if (size < FX_UNKNOWN) flowexec::Fail(TF_INVALID_ARGUMENT, "a dimension cannot be ", size);
  }
};

class ShapeHandle {
  friend class InferenceContext;
  TF_ShapeHandle value_ = {FX_UNKNOWN, {}};
};

class InferenceContext : public flowexec::NodeInfo {
 public:
  static constexpr int64 kUnknownDim = FX_UNKNOWN;
  static constexpr int32 kUnknownRank = FX_UNKNOWN;

  explicit InferenceContext(TF_ShapeInferenceContext* c)
      : NodeInfo(FX_ShapeNode(c)), c_(c), outputs_(num_outputs()) {}

  // ---- The node ----

  ShapeHandle input(int64 index) const {
    ShapeHandle shape;
    TF_ShapeInferenceContextGetInput(c_, InputIndex(index), &shape.value_, nullptr);
    return shape;
  }
  Status input(StringPiece argument, std::vector<ShapeHandle>* shapes) const {
    int index, stop;
    TF_RETURN_IF_ERROR(InputRange(argument, &index, &stop));
    for (shapes->clear(); index < stop; ++index) shapes->push_back(input(index));
    return OkStatus();
  }
  // Returns null unless the input's value is known before the run.
  const Tensor* input_tensor(int index) {
    TF_Tensor* handle = FX_InputValue(c_, InputIndex(index));
    return handle ? &values_.emplace_back(Tensor::Adopt(handle)) : nullptr;
  }
  static Status GetScalarFromTensor(const Tensor* tensor, int64* value) {
    if (tensor->dims() || (tensor->dtype() != DT_INT32 && tensor->dtype() != DT_INT64)) {
      return errors::InvalidArgument("expected an int32 or int64 scalar: ", tensor->DebugString());
    }
    *value = tensor->dtype() == DT_INT32 ? tensor->scalar<int32>()() : tensor->scalar<int64>()();
    return OkStatus();
  }
  ShapeHandle output(int index) const { return outputs_[OutputIndex(index)]; }
  void set_output(int index, ShapeHandle shape) {
    outputs_[OutputIndex(index)] = shape;
    TF_ShapeInferenceContextSetOutput(c_, index, &shape.value_, nullptr);
  }
  Status set_output(StringPiece argument, const std::vector<ShapeHandle>& shapes) {
    int start, stop;
    TF_RETURN_IF_ERROR(OutputRange(argument, &start, &stop));
    if (shapes.size() != static_cast<size_t>(stop - start)) {
      return errors::InvalidArgument("output '", argument, "' needs ", stop - start, " shapes");
    }
    for (const ShapeHandle& shape : shapes) set_output(start++, shape);
    return OkStatus();
  }

  // ---- Reading ----

  static int32 Rank(const ShapeHandle& shape) { return static_cast<int32>(shape.value_.rank); }
  static bool RankKnown(const ShapeHandle& shape) { return Rank(shape) != kUnknownRank; }
  static int64 Value(DimensionOrConstant dim) { return std::max(dim.code_, kUnknownDim); }
  static bool ValueKnown(DimensionOrConstant dim) { return dim.code_ >= 0; }
  static DimensionHandle Dim(const ShapeHandle& shape, int64 axis) {
    if (!RankKnown(shape)) return UnknownDim();
    flowexec::Require(Normalize(shape, &axis));
    return DimensionHandle(shape.value_.dims[axis]);
  }
  static DimensionHandle DimKnownRank(const ShapeHandle& shape, int64 axis) {
    return Dim(shape, axis);
  }
  DimensionHandle NumElements(const ShapeHandle& shape) {
    DimensionHandle count = MakeDim(RankKnown(shape) ? 1 : kUnknownDim);
    for (int axis = 0; axis < Rank(shape); ++axis) count = Combine('*', count, Dim(shape, axis));
    return count;
  }
  static bool FullyDefined(const ShapeHandle& shape) {
    const int64* dims = shape.value_.dims;
    return RankKnown(shape) &&
           std::all_of(dims, dims + Rank(shape), [](int64 d) { return d >= 0; });
  }
  static string DebugString(DimensionHandle dim) {
    return ValueKnown(dim) ? std::to_string(Value(dim)) : "?";
  }
  static string DebugString(const ShapeHandle& shape) {
    std::vector<string> words;
    for (int axis = 0; axis < Rank(shape); ++axis) words.push_back(DebugString(Dim(shape, axis)));
    return RankKnown(shape) ? "[" + absl::StrJoin(words, ",") + "]" : "?";
  }

  // ---- Making ----

  static DimensionHandle MakeDim(DimensionOrConstant dim) { return dim; }
  static DimensionHandle UnknownDim() { return {}; }
  static ShapeHandle MakeShape(std::initializer_list<DimensionOrConstant> dims) { return Of(dims); }
  static ShapeHandle MakeShape(const std::vector<DimensionHandle>& dims) { return Of(dims); }
  static ShapeHandle Scalar() { return MakeShape({}); }
  static ShapeHandle Vector(DimensionOrConstant size) { return MakeShape({size}); }
  static ShapeHandle Matrix(DimensionOrConstant rows, DimensionOrConstant columns) {
    return MakeShape({rows, columns});
  }
  static ShapeHandle UnknownShape() { return {}; }
  static ShapeHandle UnknownShapeOfRank(int64 rank) {
    return rank == kUnknownRank ? UnknownShape() : Of(std::vector<DimensionHandle>(rank));
  }
  static Status MakeShapeFromPartialTensorShape(const PartialTensorShape& from,
                                                ShapeHandle* result) {
    std::vector<DimensionOrConstant> dims;
    for (int axis = 0; axis < from.dims(); ++axis) dims.push_back(from.dim_size(axis));
    *result = from.unknown_rank() ? UnknownShape() : Of(dims);
    return OkStatus();
  }
  static Status MakeShapeFromTensorShape(const TensorShape& from, ShapeHandle* result) {
    return MakeShapeFromPartialTensorShape(from, result);
  }
  Status MakeShapeFromShapeTensor(int index, ShapeHandle* result) {
    TF_RETURN_IF_ERROR(WithRank(input(index), 1, result));
    FX_InputAsShape(c_, index, &result->value_);
    return OkStatus();
  }
  Status MakeDimForScalarInput(int index, DimensionHandle* result) {
    ShapeHandle sizes;
    TF_RETURN_IF_ERROR(WithRank(input(index), 0, &sizes));
    FX_InputAsShape(c_, index, &sizes.value_);
    *result = Dim(sizes, 0);
    if (ValueKnown(*result) || !input_tensor(index)) return OkStatus();
    return errors::InvalidArgument("input ", index, " is a size, so must be an integer from 0 up");
  }

  // ---- Requiring and combining ----

#define FX_THROUGH_C(Method)                                                            \
  Status Method(ShapeHandle shape, int64 rank, ShapeHandle* result) {                   \
    flowexec::CStatus status;                                                           \
    TF_ShapeInferenceContext##Method(c_, &shape.value_, rank, &result->value_, status); \
    return status.Import();                                                             \
  }
  FX_THROUGH_C(WithRank)
  FX_THROUGH_C(WithRankAtLeast)
  FX_THROUGH_C(WithRankAtMost)
#undef FX_THROUGH_C

  static Status WithValue(DimensionHandle dim, int64 size, DimensionHandle* result) {
    return Merge(dim, MakeDim(size), result);
  }
  static Status Merge(DimensionHandle a, DimensionHandle b, DimensionHandle* result) {
    if (ValueKnown(a) && ValueKnown(b) && a.code_ != b.code_) {
      return errors::InvalidArgument("dimensions must be equal, but are ", a.code_, " and ",
                                     b.code_);
    }
    *result = a.code_ == FX_UNKNOWN || ValueKnown(b) ? b : a;
    return OkStatus();
  }
  static Status Merge(ShapeHandle a, ShapeHandle b, ShapeHandle* result) {
    ShapeHandle merged = RankKnown(a) ? a : b;
    bool fits = !RankKnown(b) || Rank(merged) == Rank(b);
    for (int axis = 0; fits && axis < Rank(b); ++axis) {
      DimensionHandle dim;
      fits = Merge(Dim(merged, axis), Dim(b, axis), &dim).ok();
      merged.value_.dims[axis] = dim.code_;
    }
    *result = fits ? merged : UnknownShape();
    if (fits) return OkStatus();
    return errors::InvalidArgument("shapes must be equal, but are ", DebugString(a), " and ",
                                   DebugString(b));
  }
  Status MergePrefix(ShapeHandle whole, ShapeHandle prefix, ShapeHandle* whole_result,
                     ShapeHandle* prefix_result) {
    if (RankKnown(whole) && RankKnown(prefix)) {
      ShapeHandle head, tail;
      TF_RETURN_IF_ERROR(Subshape(whole, 0, Rank(prefix), &head));
      TF_RETURN_IF_ERROR(Subshape(whole, Rank(prefix), &tail));
      TF_RETURN_IF_ERROR(Merge(head, prefix, &prefix));
      TF_RETURN_IF_ERROR(Concatenate(prefix, tail, &whole));
    }
    *whole_result = whole;
    *prefix_result = prefix;
    return OkStatus();
  }

  Status Subshape(ShapeHandle shape, int64 start, ShapeHandle* result) {
    return Subshape(shape, start, kint64max, result);
  }
  Status Subshape(ShapeHandle shape, int64 start, int64 end, ShapeHandle* result) {
    flowexec::CStatus status;
    TF_ShapeInferenceContextSubshape(c_, &shape.value_, start, end, &result->value_, status);
    return status.Import();
  }
  Status Concatenate(ShapeHandle first, ShapeHandle second, ShapeHandle* result) {
    flowexec::CStatus status;
    TF_ShapeInferenceContextConcatenateShapes(c_, &first.value_, &second.value_, &result->value_,
                                              status);
    return status.Import();
  }
  static Status ReplaceDim(ShapeHandle shape, int64 axis, DimensionHandle dim,
                           ShapeHandle* result) {
    if (RankKnown(shape)) {
      TF_RETURN_IF_ERROR(Normalize(shape, &axis));
      shape.value_.dims[axis] = dim.code_;
    }
    *result = shape;
    return OkStatus();
  }

  // ---- Arithmetic ----

  Status Add(DimensionHandle a, DimensionOrConstant b, DimensionHandle* result) {
    return Set(result, Combine('+', a, b));
  }
  Status Multiply(DimensionHandle a, DimensionOrConstant b, DimensionHandle* result) {
    return Set(result, Combine('*', a, b));
  }
  Status Subtract(DimensionHandle a, DimensionOrConstant b, DimensionHandle* result) {
    if (ValueKnown(a) && a.code_ < b.code_) {
      return errors::InvalidArgument("a dimension of ", a.code_, " cannot lose ", b.code_);
    }
    return Set(result, Combine('-', a, b));
  }
  Status Divide(DimensionHandle a, DimensionOrConstant b, bool evenly, DimensionHandle* result) {
    const bool are_known = ValueKnown(a) && ValueKnown(b);
    if (b.code_ == 0 || (evenly && are_known && a.code_ % b.code_)) {
      return errors::InvalidArgument("a dimension of ", DebugString(a), " cannot be divided by ",
                                     b.code_);
    }
    return Set(result, are_known ? MakeDim(a.code_ / b.code_) : Combine('/', a, b));
  }
  static Status Min(DimensionHandle a, DimensionOrConstant b, DimensionHandle* result) {
    const bool is_plain = (ValueKnown(a) && ValueKnown(b)) || a.code_ == b.code_;
    if (a.code_ == 0 || b.code_ == 0) return Set(result, MakeDim(0));
    return Set(result, DimensionHandle(is_plain ? std::min(a.code_, b.code_) : kUnknownDim));
  }
  static Status Max(DimensionHandle a, DimensionOrConstant b, DimensionHandle* result) {
    const bool is_plain = (ValueKnown(a) && ValueKnown(b)) || a.code_ == b.code_;
    return Set(result, DimensionHandle(is_plain ? std::max(a.code_, b.code_) : kUnknownDim));
  }

 private:
  template <typename Dims>
  static ShapeHandle Of(const Dims& dims) {
    if (dims.size() > FX_MAX_RANK)
      flowexec::Fail(TF_INVALID_ARGUMENT, "no shape has rank ", dims.size());
    ShapeHandle shape;
    shape.value_.rank = 0;
    for (DimensionHandle dim : dims) shape.value_.dims[shape.value_.rank++] = dim.code_;
    return shape;
  }

  static Status Normalize(const ShapeHandle& shape, int64* axis) {
    if (*axis < -Rank(shape) || *axis >= Rank(shape)) {
      return errors::InvalidArgument("shape ", DebugString(shape), " has no axis ", *axis);
    }
    *axis += *axis < 0 ? Rank(shape) : 0;
    return OkStatus();
  }

  static Status Set(DimensionHandle* result, DimensionHandle value) {
    *result = value;
    return OkStatus();
  }

  DimensionHandle Combine(char operation, DimensionHandle a, DimensionHandle b) {
    return DimensionHandle(FX_CombineDims(c_, operation, a.code_, b.code_));
  }

  TF_ShapeInferenceContext* c_;
  std::vector<ShapeHandle> outputs_;
  std::deque<Tensor> values_;
};

}  // namespace tensorflow::shape_inference
