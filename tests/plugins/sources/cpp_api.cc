// Ops that use the breadth of the C++ API, in old and new spellings.
#include <unsupported/Eigen/CXX11/Tensor>

#include "absl/strings/str_format.h"
#include "tensorflow/c/kernels.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/public/tensor.h"

using namespace tensorflow;
using shape_inference::DimensionHandle;
using shape_inference::InferenceContext;
using shape_inference::ShapeHandle;
typedef Eigen::ThreadPoolDevice CPUDevice;

// ---- Types and views ----

REGISTER_OP("CcAffine")
    .Input("x: T")
    .Output("y: T")
    .Attr("T: numbertype")
    .Attr("factor: float = 2")
    .SetShapeFn(shape_inference::UnchangedShape)
    .Doc(R"doc(
x * factor + x
)doc");

template <typename Device, typename T>
class Affine : public OpKernel {
 public:
  explicit Affine(OpKernelConstruction* ctx) : OpKernel(ctx) {
    const DataType dtype = DataTypeToEnum<T>::v();
    OP_REQUIRES_OK(ctx, ctx->MatchSignature({dtype}, {dtype}));
    OP_REQUIRES_OK(ctx, ctx->GetAttr("factor", &factor_));
    OP_REQUIRES(ctx, factor_ != 0, errors::InvalidArgument("factor is ", factor_, " in ", name()));
  }
  void Compute(OpKernelContext* ctx) override {
    Tensor* y = nullptr;
    OP_REQUIRES_OK(ctx, ctx->forward_input_or_allocate_output({0}, 0, ctx->input(0).shape(), &y));
    typename TTypes<T>::ConstFlat in = ctx->input(0).flat<T>();
    auto out = y->template flat<T>();
    out = in;
    for (int i = 0; i < in.size(); ++i) out(i) += in(i) * static_cast<T>(factor_);
  }

 private:
  float factor_;
};

#define REGISTER(T)                                                                   \
  REGISTER_KERNEL_BUILDER(Name("CcAffine").Device(DEVICE_CPU).TypeConstraint<T>("T"), \
                          Affine<CPUDevice, T>)
TF_CALL_NUMBER_TYPES_NO_INT32(REGISTER);
REGISTER(int32);
REGISTER_KERNEL_BUILDER(Name("CcAffine").Device(DEVICE_GPU).HostMemory("x"),
                        Affine<CPUDevice, float>)

#define KERNEL(Op)                                          \
  struct Op : OpKernel {                                    \
    using OpKernel::OpKernel;                               \
    void Compute(OpKernelContext* ctx) override;            \
  };                                                        \
  REGISTER_KERNEL_BUILDER(Name(#Op).Device(DEVICE_CPU), Op) \
  void Op::Compute(OpKernelContext* ctx)

REGISTER_OP("CcNarrow")
    .Input("x: float")
    .Output("h: half")
    .Output("b: bfloat16")
    .Output("back: float");
KERNEL(CcNarrow) {
  const auto x = ctx->input(0).vec<float>();
  Tensor *h, *b, *back;
  OP_REQUIRES_OK(ctx, ctx->allocate_output("h", {x.size()}, &h));
  OP_REQUIRES_OK(ctx, ctx->allocate_output("b", {x.size()}, &b));
  OP_REQUIRES_OK(ctx, ctx->allocate_output(2, TensorShape({2, x.size()}), &back));
  for (int i = 0; i < x.size(); ++i) {
    back->matrix<float>()(0, i) = h->vec<Eigen::half>()(i) = Eigen::half(x(i));
    back->matrix<float>()(1, i) = b->vec<bfloat16>()(i) = bfloat16(x(i));
  }
}

// y[k, j, i] = x[i, j, k], with the sums of x's rows, and x's own buffer as one row.
REGISTER_OP("CcViews")
    .Input("x: int64")
    .Output("y: int64")
    .Output("sums: int64")
    .Output("row: int64");
KERNEL(CcViews) {
  const Tensor* x;
  OP_REQUIRES_OK(ctx, ctx->input("x", &x));
  OP_REQUIRES(ctx, x->dims() == 3,
              errors::InvalidArgument("not a cube: ", x->shape().DebugString()));
  auto sizes = x->shape().dim_sizes();
  Tensor y, *sums, *row;
  OP_REQUIRES_OK(
      ctx, ctx->allocate_temp(DT_INT64,
                              TensorShape(std::vector<int64>(sizes.rbegin(), sizes.rend())), &y));
  for (int i = 0; i < sizes[0]; ++i)
    for (int j = 0; j < sizes[1]; ++j)
      for (int k = 0; k < sizes[2]; ++k)
        y.tensor<int64, 3>()(k, j, i) = x->tensor<int64, 3>()(i, j, k);
  ctx->set_output(0, y);

  TensorShape shape = x->shape();
  shape.RemoveLastDims(1);
  OP_REQUIRES_OK(ctx, ctx->allocate_output(1, shape, &sums));
  sums->flat<int64>().setZero();
  const auto rows = x->flat_inner_dims<int64>();
  for (int i = 0; i < rows.dimension(0); ++i)
    for (int j = 0; j < rows.dimension(1); ++j) sums->flat<long long>()(i) += rows(i, j);

  OP_REQUIRES_OK(ctx, ctx->allocate_output(2, {0}, &row));
  shape.set_dim(1, x->NumElements());
  shape.RemoveDim(0);
  CHECK(!row->CopyFrom(*x, TensorShape({x->NumElements() + 1})));
  shape.InsertDim(0, 1);
  CHECK(row->CopyFrom(*x, shape)) << "sizes differ";
}

REGISTER_OP("CcReverseList")
    .Input("xs: N * T")
    .Output("ys: N * T")
    .Output("step: int64")
    .Attr("N: int")
    .Attr("T: type");
KERNEL(CcReverseList) {
  OpInputList xs;
  OpOutputList ys;
  OP_REQUIRES_OK(ctx, ctx->input_list("xs", &xs));
  OP_REQUIRES_OK(ctx, ctx->output_list("ys", &ys));
  for (int i = 0; i < xs.size(); ++i) ys.set(i, xs[xs.size() - 1 - i]);
  OP_REQUIRES_OK(ctx, ctx->set_output("step", Tensor(ctx->step_id())));
}

REGISTER_OP("CcLimits").Output("limits: T").Attr("T: {half, bfloat16}");
template <typename T>
struct CcLimits : OpKernel {
  explicit CcLimits(OpKernelConstruction* ctx) : OpKernel(ctx) {
    using L = std::numeric_limits<T>;
    const T limits[] = {L::lowest(),   Eigen::NumTraits<T>::highest(), L::min(),
                        L::epsilon(),  L::denorm_min(),                L::infinity(),
                        L::quiet_NaN(), sqrt(T(36)) / 4};
    OP_REQUIRES_OK(ctx, ctx->allocate_temp(output_types()[0], {8}, &limits_));
    absl::Span<T> out(limits_.flat<T>().data(), 8);
    std::copy_n(limits, out.size(), out.begin());
  }
  void Compute(OpKernelContext* ctx) override { ctx->set_output(0, limits_); }
  Tensor limits_;
};
#define REGISTER_LIMITS(T) \
  REGISTER_KERNEL_BUILDER(Name("CcLimits").Device(DEVICE_CPU).TypeConstraint<T>("T"), CcLimits<T>)
TF_CALL_half(REGISTER_LIMITS) TF_CALL_bfloat16(REGISTER_LIMITS)

// x[start:stop], x[-1], and the shape of x as a column.
REGISTER_OP("CcRows")
    .Input("x: int32")
    .Input("range: int32")
    .Output("rows: int32")
    .Output("last: int32")
    .Output("sizes: int64");
KERNEL(CcRows) {
  const Tensor& x = ctx->input(0);
  const auto range = ctx->input(1).vec<int32>();
  ctx->set_output(0, x.Slice(range(0), range(1)));
  ctx->set_output(1, x.SubSlice(x.dim_size(0) - 1));
  Tensor* sizes;
  OP_REQUIRES_OK(ctx, ctx->forward_input_or_allocate_output({"x"}, "sizes", {x.dims(), 1}, &sizes));
  TTypes<int64>::Matrix column(sizes->flat<int64>().data(), x.dims(), 1);
  Eigen::array<int, 2> at = {0, 0};
  for (const TensorShapeDim dim : x.shape()) column(at) = dim.size, ++at[0];
}

struct Bounds {
  static const int kMost = 4;  // It has no definition, and so no address.
};

REGISTER_OP("CcMessage");
KERNEL(CcMessage) {
  CHECK_LT(ctx->num_inputs(), Bounds::kMost);
  OP_REQUIRES_OK(ctx, []() -> tsl::Status {
    const string text = absl::StrFormat("%03d%% %d %zu %x %c|%-3s|%.2f %v ", 7, kint64min,
                                        kuint64max, -1, 'c', string("s"), 0.5f, Bounds::kMost);
    TF_RETURN_WITH_CONTEXT_IF_ERROR(errors::Aborted(text, Bounds::kMost), "in ", 2);
    return OkStatus();
  }());
}

// ---- Attrs ----

REGISTER_OP("CcAttrs")
    .Attr("ints: list(int) = [1, 2]")
    .Attr("words: list(string) = ['a', 'bc']")
    .Attr("flags: list(bool) = [true]")
    .Attr("dtype: type = DT_DOUBLE")
    .Attr("shape: shape = { dim { size: 2 } dim { size: -1 } }");
struct CcAttrs : OpKernel {
  explicit CcAttrs(OpKernelConstruction* ctx) : OpKernel(ctx) {
    std::vector<int32> ints;
    std::vector<string> words;
    std::vector<bool> flags;
    DataType dtype;
    PartialTensorShape shape;
    TensorShape whole;
    OP_REQUIRES_OK(ctx, ctx->GetAttr("ints", &ints));
    TF_CHECK_OK(ctx->GetAttr("words", &words));
    TF_CHECK_OK(ctx->GetAttr("flags", &flags));
    TF_CHECK_OK(ctx->GetAttr("dtype", &dtype));
    TF_CHECK_OK(ctx->GetAttr("shape", &shape));
    ctx->SetStatus(absl::AbortedError(absl::StrCat(
        absl::StrJoin(ints, "+"), " ", absl::StrJoin(words, "+"), " ", flags.size(), " ",
        DataTypeString(dtype), " ", shape.DebugString(), " ", ctx->GetAttr("shape", &whole).ok(),
        " ", ctx->HasAttr("nope"), " ", ctx->GetAttr("nope", &dtype).ToString())));
  }
  void Compute(OpKernelContext*) override {}
};
REGISTER_KERNEL_BUILDER(Name("CcAttrs").Device(DEVICE_CPU), CcAttrs);

// ---- Shape functions ----

REGISTER_OP("CcShapes").Input("a: float").Input("b: float")
    .Output("product: float").Output("stacked: float").Output("flat: float").Output("half: float")
    .SetShapeFn([](InferenceContext* c) {
      ShapeHandle a, b, stacked;
      DimensionHandle inner, rows, half;
      TF_RETURN_IF_ERROR(c->WithRank(c->input(0), 2, &a));
      TF_RETURN_IF_ERROR(c->WithRank(c->input(1), 2, &b));
      TF_RETURN_IF_ERROR(c->Merge(c->Dim(a, 1), c->Dim(b, 0), &inner));
      c->set_output(0, c->MakeShape({c->Dim(a, 0), inner, c->Dim(b, -1), 1}));
      TF_RETURN_IF_ERROR(c->Add(c->Dim(a, 0), c->Dim(b, 1), &rows));
      TF_RETURN_IF_ERROR(c->Subtract(rows, 1, &rows));
      TF_RETURN_IF_ERROR(c->ReplaceDim(a, 0, rows, &stacked));
      c->set_output(1, stacked);
      c->set_output(2, c->Vector(c->NumElements(a)));
      TF_RETURN_IF_ERROR(c->Divide(c->NumElements(a), 2, true, &half));
      c->set_output(3, c->Matrix(half, InferenceContext::kUnknownDim));
      return Status::OK();
    });

REGISTER_OP("CcFromValues")
    .Input("dims: int32")
    .Input("count: int32")
    .Output("a: float")
    .Output("b: float")
    .SetShapeFn([](InferenceContext* c) -> absl::Status {
      ShapeHandle shape;
      DimensionHandle count;
      TF_RETURN_IF_ERROR(c->MakeShapeFromShapeTensor(0, &shape));
      TF_RETURN_IF_ERROR(c->MakeDimForScalarInput(1, &count));
      c->set_output(0, shape);
      const Tensor* value = c->input_tensor(1);
      int64 number = -2;
      if (value) TF_RETURN_IF_ERROR(c->GetScalarFromTensor(value, &number));
      c->set_output(1, c->Matrix(count, number + 1));
      return absl::OkStatus();
    });

REGISTER_OP("CcPrefix").Input("x: float").Input("prefix: float")
    .Output("whole: float").Output("part: float").Output("again: float")
    .SetShapeFn([](InferenceContext* c) {
      ShapeHandle whole, part;
      TF_RETURN_IF_ERROR(c->MergePrefix(c->input(0), c->input(1), &whole, &part));
      c->set_output(0, whole);
      c->set_output(1, part);
      c->set_output(2, c->output(0));
      return OkStatus();
    });

REGISTER_OP("CcBroadcast").Input("x: float").Input("y: float").Output("z: float")
    .SetShapeFn(shape_inference::BroadcastBinaryOpShapeFn);

REGISTER_OP("CcBadShape").Input("x: float").Output("y: float").SetShapeFn([](InferenceContext* c) {
  if (c->Rank(c->input(0)) == 0) throw std::runtime_error("thrown by a shape function");
  c->set_output(0, c->Vector(c->Dim(c->input(0), 4)));
  return OkStatus();
});

// ---- Failures, threads and async calls ----

static std::atomic<int64> live_kernels;

template <typename Base>
class Actor : public Base {
 public:
  explicit Actor(OpKernelConstruction* ctx) : Base(ctx) {
    TF_CHECK_OK(ctx->GetAttr("act", &act_));
    TF_CHECK_OK(ctx->GetAttr("gate", &gate_));
    if (act_ == "throw when made") throw std::logic_error("thrown by a constructor");
    ++live_kernels;
  }
  ~Actor() override {
    --live_kernels;
    CHECK_NE(act_, "check when closed");
  }

  void Act(OpKernelContext* ctx) {
    const Tensor& x = ctx->input(0);
    char news = 'a';
    if (gate_ >= 0) CHECK(write(gate_, &news, 1) == 1 && read(gate_, &news, 1) >= 0);
    if (act_ == "throw") throw std::runtime_error("thrown by a kernel");
    if (act_ == "throw a number") throw 3;
    if (act_ == "run out of memory") throw std::bad_alloc();
    if (act_ == "check") CHECK_EQ(x.dims(), 7) << "dims, as " << x.shape();
    if (act_ == "check and swallow") try { CHECK(false) << "swallowed"; } catch (...) {}
    if (act_ == "check on a helper") std::thread([] { LOG(FATAL) << "on a helper"; }).join();
    if (act_ == "wrong type") x.flat<float>();
    if (act_ == "wrong rank") x.matrix<int32>();
    if (act_ == "not a scalar") x.scalar<int32>();
    if (act_ == "no such element") x.flat<int32>()(x.NumElements());
    if (act_ == "no such input") ctx->input(1);
    if (act_ == "no such axis") x.dim_size(1);
    if (act_ == "negative size") TensorShape({-1});
    if (act_ == "require")
      OP_REQUIRES(ctx, false, errors::Unimplemented("size ", x.dim_size(0), int8(7)));
    if (act_ == "wrong dtype") return ctx->set_output(0, Tensor(1.5f));
    if (act_ != "unset") ctx->set_output(0, Tensor(static_cast<int64>(pthread_self())));
  }

 protected:
  string act_;
  int gate_;
};

struct Sync : Actor<OpKernel> {
  using Actor::Actor;
  void Compute(OpKernelContext* ctx) override { Act(ctx); }
};

template <bool kExpensive>
struct Declared : Sync {
  using Sync::Sync;
  bool IsExpensive() override { return kExpensive; }
};

struct Later : Actor<AsyncOpKernel> {
  using Actor::Actor;
  void ComputeAsync(OpKernelContext* ctx, DoneCallback done) override {
    if (act_ == "drop") return;
    if (act_ == "throw") Act(ctx);
    OP_REQUIRES_ASYNC(ctx, act_ != "require at once", errors::Aborted("at once"), done);
    std::thread([this, ctx, done = std::move(done)] {
      if (act_ == "drop later") return;
      Act(ctx);
      done();
    }).detach();
  }
};

#define ACTOR(name, ...)                         \
  REGISTER_OP(name)                              \
      .Input("x: int32")                         \
      .Output("thread: int64")                   \
      .Attr("act: string = ''")                  \
      .Attr("gate: int = -1")                    \
      .SetShapeFn(shape_inference::ScalarShape); \
  REGISTER_KERNEL_BUILDER(Name(name).Device(DEVICE_CPU), __VA_ARGS__)
ACTOR("CcAct", Sync)
ACTOR("CcCheap", Declared<false>) ACTOR("CcCostly", Declared<true>) ACTOR("CcLater", Later)

// ---- The two APIs in one file ----

REGISTER_OP("CcLive").Attr("throws: bool = false").Output("count: int64");
REGISTER_OP("CcThrowInC");
REGISTER_OP("CcThrowInAsyncC");

TF_ATTRIBUTE_UNUSED static bool registered = [] {
  if (!SHOULD_REGISTER_OP_KERNEL("CcLive")) return false;
  TF_Status* status = TF_NewStatus();
  const auto count = [](void*, TF_OpKernelContext* ctx) {
    TF_Tensor* out = TF_AllocateOutput(ctx, 0, TF_INT64, nullptr, 0, 8, nullptr);
    *static_cast<int64*>(TF_TensorData(out)) = live_kernels;
    TF_DeleteTensor(out);
  };
  TF_RegisterKernelBuilder("", TF_NewKernelBuilder("CcLive", DEVICE_CPU, nullptr, count, nullptr),
                           status);
  const auto throws = [](auto...) -> void { throw std::out_of_range("thrown through C"); };
  TF_RegisterKernelBuilder(
      "", TF_NewKernelBuilder("CcThrowInC", DEVICE_CPU, nullptr, throws, nullptr), status);
  TF_RegisterKernelBuilder(
      "", TF_NewAsyncKernelBuilder("CcThrowInAsyncC", DEVICE_CPU, nullptr, throws, nullptr),
      status);
  CHECK_EQ(TF_OK, TF_GetCode(status)) << "while registering";
  TF_DeleteStatus(status);
  return true;
}();
