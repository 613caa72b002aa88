// The op of my_add.c in C++. This file builds against TensorFlow too.

#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"

using namespace tensorflow;

REGISTER_OP("MyAdd")
    .Input("x: int32")
    .Input("y: int32")
    .Output("z: int32")
    .SetShapeFn(shape_inference::MergeBothInputsShapeFn)
    .Doc("x + y, for tensors of one shape.");

class MyAdd : public OpKernel {
 public:
  explicit MyAdd(OpKernelConstruction* ctx) : OpKernel(ctx) {}

  void Compute(OpKernelContext* ctx) override {
    const Tensor &x = ctx->input(0), &y = ctx->input(1);
    OP_REQUIRES(ctx, x.IsSameSize(y), absl::InvalidArgumentError("x and y must have one shape"));
    Tensor* z;
    OP_REQUIRES_OK(ctx, ctx->allocate_output(0, x.shape(), &z));

    const auto a = x.flat<int32_t>(), b = y.flat<int32_t>();
    auto c = z->flat<int32_t>();
    // In unsigned arithmetic, an overflow wraps around as it does in NumPy.
    for (int64_t i = 0; i < c.size(); ++i) c(i) = static_cast<uint32_t>(a(i)) + b(i);
  }
};

REGISTER_KERNEL_BUILDER(Name("MyAdd").Device(DEVICE_CPU), MyAdd);
