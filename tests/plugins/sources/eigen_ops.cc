// Kernels that need the real Eigen. Like many a real one, this asks for Eigen's GPU code too.
#define EIGEN_USE_THREADS
#define EIGEN_USE_GPU

#include "doubling.h"
#include "tensorflow/core/framework/numeric_op.h"
#include "third_party/eigen3/Eigen/Core"
#include "third_party/eigen3/unsupported/Eigen/CXX11/Tensor"

using Cpu = Eigen::ThreadPoolDevice;

REGISTER_OP("EigenSquash").Input("x: T").Output("y: T").Attr("T: {half, bfloat16, float}");
template <typename T>
struct SquashOp : UnaryElementWiseOp<T, SquashOp<T>> {
  using UnaryElementWiseOp<T, SquashOp<T>>::UnaryElementWiseOp;
  void Operate(OpKernelContext* ctx, const Tensor& input, Tensor* y) {
    auto x = To32Bit(input.flat<T>());
    To32Bit(y->flat<T>()).device(ctx->eigen_device<Cpu>()) = x / (x.abs() + x.constant(T(1)));
  }
};
#define REGISTER(T)                                                                         \
  REGISTER_KERNEL_BUILDER(Name("EigenSquash").Device(DEVICE_CPU).TypeConstraint<T>("T"), \
                          SquashOp<T>)
TF_CALL_half(REGISTER) TF_CALL_bfloat16(REGISTER) TF_CALL_float(REGISTER)

// a @ b, the sum of that, and a.T.
REGISTER_OP("EigenProduct").Input("a: float").Input("b: float").Output("product: float")
    .Output("total: float").Output("transposed: float");
struct ProductOp : OpKernel {
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* ctx) override {
    const Tensor &a = ctx->input(0), &b = ctx->input(1);
    Tensor *product, *total, *transposed;
    OP_REQUIRES_OK(ctx, ctx->allocate_output(0, {a.dim_size(0), b.dim_size(1)}, &product));
    OP_REQUIRES_OK(ctx, ctx->allocate_output(1, {}, &total));
    OP_REQUIRES_OK(ctx, ctx->allocate_output(2, {a.dim_size(1), a.dim_size(0)}, &transposed));
    const Cpu& cpu = ctx->eigen_cpu_device();
    const Eigen::array<Eigen::IndexPair<Eigen::Index>, 1> axes = {{{1, 0}}};
    const TTypes<float>::ConstMatrix left = a.matrix<float>(), right = b.matrix<float>();
    const auto expression = left.contract(right, axes);
    product->matrix<float>().device(cpu) = expression;
    total->scalar<float>().device(cpu) = product->flat<float>().sum();
    using Rows = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
    Eigen::Map<Rows>(transposed->flat<float>().data(), a.dim_size(1), a.dim_size(0)) =
        Eigen::Map<const Rows>(left.data(), a.dim_size(0), a.dim_size(1)).transpose();
  }
};
REGISTER_KERNEL_BUILDER(Name("EigenProduct").Device(DEVICE_CPU), ProductOp);

REGISTER_OP("EigenAct").Input("x: float").Output("y: float").Attr("act: string");
struct ActOp : OpKernel {
  explicit ActOp(OpKernelConstruction* ctx) : OpKernel(ctx) {
    OP_REQUIRES_OK(ctx, ctx->GetAttr("act", &act));
  }
  void Compute(OpKernelContext* ctx) override {
    const Tensor& x = ctx->input(0);
    const Tensor tail = x.Slice(1, x.dim_size(0));
    Tensor* y;
    OP_REQUIRES_OK(ctx, ctx->allocate_output(0, tail.shape(), &y));
    if (act == "copy the tail") y->flat<float>() = tail.unaligned_flat<float>();
    if (act == "misaligned") y->flat<float>() = tail.flat<float>();
    if (act == "two shapes") y->flat<float>() = x.flat<float>() + y->flat<float>();
    if (act == "stray") x.matrix<float>()(0, x.dim_size(1));
    if (act == "stray in braces") x.matrix<float>()({x.dim_size(0), 0});
  }
  string act;
};
REGISTER_KERNEL_BUILDER(Name("EigenAct").Device(DEVICE_CPU), ActOp);

static void Spread(OpKernelContext* ctx, const string& how, Doubling& work) {
  const Cpu& cpu = ctx->eigen_device<Cpu>();
  const Eigen::TensorOpCost cost(0, 0, kCostly);
  cpu.parallelFor(work.size, cost, [&](Eigen::Index begin, Eigen::Index end) {
    if (how != "nested") return work(begin, end);
    cpu.parallelFor(end - begin, cost, [&](auto a, auto b) { work(begin + a, begin + b); });
  });
}

DOUBLING_OP("EigenSpread");
REGISTER_KERNEL_BUILDER(Name("EigenSpread").Device(DEVICE_CPU), DoublingOp<Spread>);

void Launch(const Eigen::GpuDevice& gpu, void* stream);
struct GpuOp : OpKernel {
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* ctx) override {
    Launch(ctx->eigen_gpu_device(), ctx->eigen_device<Eigen::GpuDevice>().stream());
  }
};
REGISTER_KERNEL_BUILDER(Name("EigenAct").Device(DEVICE_GPU), GpuOp);
