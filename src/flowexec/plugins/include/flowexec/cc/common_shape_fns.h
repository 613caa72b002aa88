// This header has ready-made shape functions.
#pragma once

#include "flowexec/cc/shape_inference.h"

namespace tensorflow::shape_inference {

inline Status UnknownShape(InferenceContext* c) {
  for (int index = 0; index < c->num_outputs(); ++index) c->set_output(index, c->UnknownShape());
  return OkStatus();
}

inline Status NoOutputs(InferenceContext*) { return OkStatus(); }

inline Status ScalarShape(InferenceContext* c) {
  c->set_output(0, c->Scalar());
  return OkStatus();
}

inline Status UnchangedShape(InferenceContext* c) {
  c->set_output(0, c->input(0));
  return OkStatus();
}

#define FX_UNCHANGED(WithRank)                                              \
  inline Status UnchangedShape##WithRank(InferenceContext* c, int32 rank) { \
    ShapeHandle shape;                                                      \
    TF_RETURN_IF_ERROR(c->WithRank(c->input(0), rank, &shape));             \
    c->set_output(0, shape);                                                \
    return OkStatus();                                                      \
  }
FX_UNCHANGED(WithRank)
FX_UNCHANGED(WithRankAtLeast)
FX_UNCHANGED(WithRankAtMost)
#undef FX_UNCHANGED

inline Status MergeBothInputsShapeFn(InferenceContext* c) {
  ShapeHandle shape;
  TF_RETURN_IF_ERROR(c->Merge(c->input(0), c->input(1), &shape));
  c->set_output(0, shape);
  return OkStatus();
}

// Gives the output the shape in the attr `shape`.
inline Status ExplicitShape(InferenceContext* c) {
  PartialTensorShape attr;
  ShapeHandle shape;
  TF_RETURN_IF_ERROR(c->GetAttr("shape", &attr));
  TF_RETURN_IF_ERROR(c->MakeShapeFromPartialTensorShape(attr, &shape));
  c->set_output(0, shape);
  return OkStatus();
}

inline Status BroadcastBinaryOpShapeFn(InferenceContext* c) {
  const ShapeHandle x = c->input(0), y = c->input(1);
  if (!c->RankKnown(x) || !c->RankKnown(y)) return UnknownShape(c);
  std::vector<DimensionHandle> dims;
  for (int axis = -std::max(c->Rank(x), c->Rank(y)); axis < 0; ++axis) {
    const DimensionHandle a = -axis <= c->Rank(x) ? c->Dim(x, axis) : c->MakeDim(1);
    const DimensionHandle b = -axis <= c->Rank(y) ? c->Dim(y, axis) : c->MakeDim(1);
    DimensionHandle& dim = dims.emplace_back();
    if (c->Value(a) == 1 || c->Value(b) == 1) {
      dim = c->Value(a) == 1 ? b : a;
    } else if (c->ValueKnown(a) || c->ValueKnown(b) || a.SameHandle(b)) {
      // Two different unknown sizes are not merged, since either may be 1.
      TF_RETURN_IF_ERROR(c->Merge(a, b, &dim));
    }
  }
  c->set_output(0, c->MakeShape(dims));
  return OkStatus();
}

}  // namespace tensorflow::shape_inference
