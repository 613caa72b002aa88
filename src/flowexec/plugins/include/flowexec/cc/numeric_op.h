// This header has base classes for kernels whose inputs and output have one type, and functors that
// fill a tensor.
#pragma once

#include "flowexec/cc/op_kernel_context.h"

namespace tensorflow {

template <typename T>
class UnaryOp : public OpKernel {
 public:
  explicit UnaryOp(OpKernelConstruction* ctx) : OpKernel(ctx) {
    const DataType dtype = DataTypeToEnum<T>::value;
    OP_REQUIRES_OK(ctx, ctx->MatchSignature({dtype}, {dtype}));
  }
};

template <typename T>
class BinaryOp : public OpKernel {
 public:
  explicit BinaryOp(OpKernelConstruction* ctx) : OpKernel(ctx) {
    const DataType dtype = DataTypeToEnum<T>::value;
    OP_REQUIRES_OK(ctx, ctx->MatchSignature({dtype, dtype}, {dtype}));
  }
};

// `Kernel` must define `Operate(ctx, x, y)`.
template <typename T, typename Kernel>
class UnaryElementWiseOp : public UnaryOp<T> {
 public:
  using UnaryOp<T>::UnaryOp;

  void Compute(OpKernelContext* ctx) override {
    Tensor* y;
    OP_REQUIRES_OK(ctx, ctx->allocate_output(0, ctx->input(0).shape(), &y));
    static_cast<Kernel*>(this)->Operate(ctx, ctx->input(0), y);
  }
};

// `Kernel` must define `Operate<kRank>(ctx, a, b, y)`.
template <typename T, typename Kernel>
class BinaryElementWiseOp : public BinaryOp<T> {
 public:
  using BinaryOp<T>::BinaryOp;

  void Compute(OpKernelContext* ctx) override {
    if (!ctx->ValidateInputsAreSameShape(this)) return;
    Tensor* y;
    OP_REQUIRES_OK(ctx, ctx->allocate_output(0, ctx->input(0).shape(), &y));
    OperateFromRank<0>(ctx, y);
  }

 private:
  template <int kRank>
  void OperateFromRank(OpKernelContext* ctx, Tensor* y) {
    if (y->dims() == kRank) {
      static_cast<Kernel*>(this)->template Operate<kRank>(ctx, ctx->input(0), ctx->input(1), y);
    } else if constexpr (kRank < 8) {
      OperateFromRank<kRank + 1>(ctx, y);
    } else {
      ctx->SetStatus(errors::InvalidArgument("the rank must be at most 8, not ", y->dims()));
    }
  }
};

namespace functor {

template <typename Device, typename T>
struct SetZeroFunctor {
  void operator()(const Device&, typename TTypes<T>::Flat x) { x.setConstant(T()); }
};

template <typename Device, typename T>
struct SetOneFunctor {
  void operator()(const Device&, typename TTypes<T>::Flat x) { x.setConstant(T(1)); }
};

template <typename Device, typename T>
struct FillFunctor {
  void operator()(const Device&, typename TTypes<T>::Flat x, typename TTypes<T>::ConstScalar value) {
    x.setConstant(value());
  }
};

}  // namespace functor

}  // namespace tensorflow
