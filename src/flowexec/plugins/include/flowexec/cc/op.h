// This header has REGISTER_OP.
#pragma once

#include <functional>

#include "flowexec/cc/shape_inference.h"

namespace tensorflow {
using OpShapeInferenceFn = std::function<Status(shape_inference::InferenceContext*)>;
}

namespace flowexec {

class OpBuilder {
 public:
  explicit OpBuilder(const std::string& name) : op_(TF_NewOpDefinitionBuilder(name.c_str())) {}

  OpBuilder& Input(const std::string& spec) { return Add(TF_OpDefinitionBuilderAddInput, spec); }
  OpBuilder& Output(const std::string& spec) { return Add(TF_OpDefinitionBuilderAddOutput, spec); }
  OpBuilder& Attr(const std::string& spec) { return Add(TF_OpDefinitionBuilderAddAttr, spec); }
  OpBuilder& Doc(const std::string& text) { return Add(FX_SetDoc, text); }
  OpBuilder& SetShapeFn(tensorflow::OpShapeInferenceFn function) {
    // The function is never deleted, since the library is never unloaded.
    FX_SetShapeState(op_, new tensorflow::OpShapeInferenceFn(std::move(function)));
    TF_OpDefinitionBuilderSetShapeInferenceFunction(op_, Infer);
    return *this;
  }

  // These do nothing: a C or C++ op is always assumed to have effects.
  OpBuilder& SetIsStateful() { return *this; }
  OpBuilder& SetIsCommutative() { return *this; }
  OpBuilder& SetIsAggregate() { return *this; }
  OpBuilder& SetDoNotOptimize() { return *this; }
  OpBuilder& SetAllowsUninitializedInput() { return *this; }
  OpBuilder& Deprecated(int, const std::string&) { return *this; }

 private:
  friend struct OpRegistrar;

  OpBuilder& Add(void (*add)(TF_OpDefinitionBuilder*, const char*), const std::string& text) {
    add(op_, text.c_str());
    return *this;
  }

  static void Infer(TF_ShapeInferenceContext* c, TF_Status* status) {
    tensorflow::shape_inference::InferenceContext context(c);
    Export((*static_cast<tensorflow::OpShapeInferenceFn*>(FX_ShapeState(c)))(&context), status);
  }

  TF_OpDefinitionBuilder* op_;
};

struct OpRegistrar {
  OpRegistrar(const OpBuilder& builder) {
    CStatus status;
    TF_RegisterOpDefinition(builder.op_, status);
    CHECK_OK(status.Import());
  }
};

}  // namespace flowexec

#define REGISTER_OP(name)                                                     \
  TF_ATTRIBUTE_UNUSED static ::flowexec::OpRegistrar FX_UNIQUE_NAME(fx_op_) = \
      ::flowexec::OpBuilder(name)
