// Kernels on strings, and ones that use the helpers of real ops, under old and new names.
#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/kernels/bounds_check.h"
#include "tensorflow/core/public/version.h"
#include "tensorflow/core/util/guarded_philox_random.h"
#include "tensorflow/core/util/tensor_format.h"
#include "third_party/eigen3/unsupported/Eigen/CXX11/Tensor"

#if TF_MAJOR_VERSION != 2 || TF_MINOR_VERSION < 16
#error "a source would choose the oldest spellings"
#endif

using namespace tensorflow;

#define KERNEL(name)                                               \
  struct name##Op : OpKernel {                                     \
    using OpKernel::OpKernel;                                      \
    void Compute(OpKernelContext* ctx) override;                   \
  };                                                               \
  REGISTER_KERNEL_BUILDER(Name(#name).Device(DEVICE_CPU), name##Op); \
  void name##Op::Compute(OpKernelContext* ctx)

template <typename T>
static void Output(OpKernelContext* ctx, int index, const std::vector<T>& items) {
  Tensor* y;
  OP_REQUIRES_OK(ctx, ctx->allocate_output(index, {static_cast<int64>(items.size())}, &y));
  std::copy(items.begin(), items.end(), y->vec<T>().data());
}

// ---- Strings ----

REGISTER_OP("Shout").Input("x: string").Output("y: string")
    .SetShapeFn(shape_inference::UnchangedShape);
KERNEL(Shout) {
  Tensor* y;
  OP_REQUIRES_OK(ctx, ctx->allocate_output(0, ctx->input(0).shape(), &y));
  const auto x = ctx->input(0).flat<tstring>();
  for (int64 i = 0; i < x.size(); ++i) {
    y->flat<string>()(i) += str_util::Uppercase(x(i));
    tstring& shouted = y->flat<tstring>()({i});
    shouted.resize_uninitialized(x(i).size() + 1);
    shouted.mdata()[x(i).size()] = '!';
  }
}

REGISTER_OP("ShoutLater").Input("x: string").Output("y: string");
struct ShoutLaterOp : AsyncOpKernel {
  using AsyncOpKernel::AsyncOpKernel;
  void ComputeAsync(OpKernelContext* ctx, DoneCallback done) override {
    ctx->env()->SchedClosure([=] {
      Tensor y = tensor::DeepCopy(ctx->input(0));
      for (int64 i = 0; i < y.NumElements(); ++i) {
        y.flat<tstring>()(i) = absl::AsciiStrToUpper(y.flat<tstring>()(i)) + "!";
      }
      ctx->set_output(0, y);
      done();
    });
  }
};
REGISTER_KERNEL_BUILDER(Name("ShoutLater").Device(DEVICE_CPU), ShoutLaterOp);

// All but the first row, as a vector that shares the input's buffer.
REGISTER_OP("Pack>Tail").Input("x: T").Output("y: T").Attr("T: type");
template <typename T>
struct TailOp : OpKernel {
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* ctx) override {
    const Tensor rows = ctx->input(0).Slice(1, ctx->input(0).dim_size(0));
    Tensor y;
    CHECK(y.CopyFrom(rows, {rows.unaligned_flat<T>().size()}));
    CHECK(!Tensor().BitcastFrom(Tensor("text"), DT_UINT8, {sizeof(tstring)}).ok());
    ctx->set_output(0, y);
  }
};
#define REGISTER(T) \
  REGISTER_KERNEL_BUILDER(Name("Pack>Tail").Device(DEVICE_CPU).TypeConstraint<T>("T"), TailOp<T>)
TF_CALL_string(REGISTER) TF_CALL_float(REGISTER)

// All its inputs so far, joined in a tensor that it keeps.
REGISTER_OP("Diary").Input("line: string").Output("all: string");
struct DiaryOp : OpKernel {
  explicit DiaryOp(OpKernelConstruction* ctx) : OpKernel(ctx) {
    OP_REQUIRES_OK(ctx, ctx->allocate_persistent(DT_STRING, {}, &kept, nullptr));
  }
  void Compute(OpKernelContext* ctx) override {
    absl::MutexLock lock(&guard);
    Tensor* all = kept.AccessTensor(ctx);
    all->scalar<tstring>()() += ctx->input(0).scalar<tstring>()();
    ctx->set_output(0, *all);
  }
  absl::Mutex guard;
  PersistentTensor kept TF_GUARDED_BY(guard);
};
REGISTER_KERNEL_BUILDER(Name("Diary").Device(DEVICE_CPU), DiaryOp);

REGISTER_OP("Pieces").Input("text: string").Output("at_word: string").Output("at_any: string")
    .Output("said: string");
KERNEL(Pieces) {
  const tstring& text = ctx->input(0).scalar<tstring>()();
  const std::vector<string> at_word = absl::StrSplit(string(text), ", ");
  Output(ctx, 0, at_word);
  Output(ctx, 1, str_util::Split(text, ", ", str_util::SkipEmpty()));
  absl::flat_hash_map<string, int> counts;
  for (absl::string_view piece : absl::StrSplit(text, ',')) ++counts[string(piece)];
  ctx->set_output(2, Tensor(strings::Printf(
                         "%s %d%d%d %s", def().op().c_str(), counts.contains("a"),
                         absl::StartsWith(text, "a,"), absl::EndsWith(text, "a,"),
                         ctx->mutable_output(1)->SummarizeValue(2).c_str())));
}

REGISTER_OP("Number").Input("text: string").Output("value: int32");
KERNEL(Number) {
  int32 value;
  OP_REQUIRES(ctx, absl::SimpleAtoi(ctx->input(0).scalar<tstring>()(), &value),
              errors::InvalidArgument("no number"));
  ctx->set_output(0, Tensor(value));
}

REGISTER_OP("Summary").Input("x: int64").Input("most: int64").Output("text: string");
KERNEL(Summary) {
  Tensor* text;
  OP_REQUIRES_OK(ctx, ctx->allocate_output(0, {}, &text));
  text->scalar<tstring>()() = ctx->input(0).SummarizeValue(ctx->input(1).scalar<int64>()());
}

// ---- Statuses ----

static StatusOr<std::unique_ptr<int>> Half(int x) {
  if (x % 2) return errors::InvalidArgument(x, " is odd");
  return std::make_unique<int>(x / 2);
}

static absl::StatusOr<int64> Quarter(int x) {
  TF_ASSIGN_OR_RETURN(auto half, Half(x));
  TF_ASSIGN_OR_RETURN(half, Half(*half));
  return StatusOr<int>(*half);
}

REGISTER_OP("Eighth").Input("x: int32").Output("y: int32").SetShapeFn([](auto* c) {
  c->set_output(0, c->Scalar());
  return Status::OK();
});
KERNEL(Eighth) {
  OP_REQUIRES_VALUE(const int64 quarter, ctx, Quarter(ctx->input(0).scalar<int32>()()));
  ctx->set_output(0, Tensor(*Half(quarter).value()));
}

// ---- Images ----

// The shape that a pool with a square window would give, and the padding above and below.
REGISTER_OP("PoolShape").Input("x: float").Output("y: float").Output("added: int64")
    .Attr("window: int").Attr("stride: int").Attr(GetPaddingAttrString())
    .Attr(GetConvnetDataFormatAttrString())
    .SetShapeFn([](shape_inference::InferenceContext* c) {
      string name;
      TensorFormat format;
      Padding padding;
      int window, stride;
      TF_RETURN_IF_ERROR(c->GetAttr("data_format", &name));
      TF_RETURN_IF_ERROR(c->GetAttr("padding", &padding));
      TF_RETURN_IF_ERROR(c->GetAttr("window", &window));
      TF_RETURN_IF_ERROR(c->GetAttr("stride", &stride));
      CHECK(FormatFromString(name, &format));
      auto shape = c->input(0);
      for (char letter : {'H', 'W'}) {
        const int axis = GetTensorDimIndex<2>(format, letter);
        auto size = c->Dim(shape, axis);
        TF_RETURN_IF_ERROR(GetWindowedOutputSizeFromDims(c, size, window, stride, padding, &size));
        TF_RETURN_IF_ERROR(c->ReplaceDim(shape, axis, size, &shape));
      }
      c->set_output(0, shape);
      return OkStatus();
    });
KERNEL(PoolShape) {
  string name;
  TensorFormat format;
  Padding padding;
  int64 window, stride, height, width, above, below, left;
  OP_REQUIRES_OK(ctx, GetNodeAttr(def(), "data_format", &name));
  OP_REQUIRES_OK(ctx, GetNodeAttr(def(), "padding", &padding));
  OP_REQUIRES_OK(ctx, GetNodeAttr(def(), "window", &window));
  OP_REQUIRES_OK(ctx, GetNodeAttr(def(), "stride", &stride));
  CHECK(FormatFromString(name, &format));
  const auto size = [&](char axis) { return GetTensorDim(ctx->input(0), format, axis); };
  OP_REQUIRES_OK(ctx, GetWindowedOutputSizeVerbose(size('H'), window, stride, padding, &height,
                                                   &above, &below));
  OP_REQUIRES_OK(ctx, GetWindowedOutputSize(size('1'), window, 1, stride, padding, &width, &left));
  ctx->set_output(0, Tensor(DT_FLOAT, ShapeFromFormat(format, size('N'), height, width, size('C'))));
  Output<int64>(ctx, 1, {above, below});
}

// ---- Views ----

REGISTER_OP("Reread").Input("x: float").Output("bits: uint32").Output("sizes: int64");
KERNEL(Reread) {
  const Tensor& x = ctx->input(0);
  const auto bits = x.bit_casted_shaped<uint32, 1>({x.NumElements()});
  Output<uint32>(ctx, 0, {bits.data(), bits.data() + bits.size()});
  const auto middle = x.flat_inner_outer_dims<float, 3>(1);
  Output<int64>(ctx, 1, {middle.dimension(0), middle.dimension(1), middle.dimension(2)});
}

// ---- Random numbers ----

REGISTER_OP("Draws").Output("floats: float").Output("doubles: double").Output("dice: uint32")
    .Attr("seed: int = 0").Attr("seed2: int = 0");
struct DrawsOp : OpKernel {
  explicit DrawsOp(OpKernelConstruction* ctx) : OpKernel(ctx) {
    OP_REQUIRES_OK(ctx, source.Init(ctx));
  }
  void Compute(OpKernelContext* ctx) override {
    const random::PhiloxRandom reserved = source.ReserveSamples32(6);
    Draw(ctx, 0, reserved, [](auto& rng) { return rng.RandFloat(); });
    Draw(ctx, 1, reserved, [](auto& rng) { return rng.RandDouble(); });
    Draw(ctx, 2, reserved, [](auto& rng) { return rng.Uniform(6); });
  }
  template <typename Next>
  void Draw(OpKernelContext* ctx, int index, random::PhiloxRandom philox, Next next) {
    random::SimplePhilox rng(&philox);
    Output(ctx, index, std::vector{next(rng), next(rng), next(rng), next(rng), next(rng), next(rng)});
  }
  GuardedPhiloxRandom source;
};
REGISTER_KERNEL_BUILDER(Name("Draws").Device(DEVICE_CPU), DrawsOp);

// ---- Shape functions that are untrue ----

REGISTER_OP("Positives").Input("x: float").Output("y: float")
    .SetShapeFn(shape_inference::UnchangedShape);
KERNEL(Positives) {
  const auto x = ctx->input(0).flat<float>();
  std::vector<float> kept;
  std::copy_if(x.data(), x.data() + x.size(), std::back_inserter(kept),
               [](float v) { return v > 0; });
  Output(ctx, 0, kept);
}

// It takes an unknown size, which reads as -1, for a number.
REGISTER_OP("Longer").Input("x: float").Output("y: float").Attr("by: int = 2")
    .Attr("fills: bool = false").Attr("T: type = DT_FLOAT")
    .SetShapeFn([](shape_inference::InferenceContext* c) {
      int by;
      TF_RETURN_IF_ERROR(c->GetAttr("by", &by));
      c->set_output(0, c->Vector(c->Value(c->Dim(c->input(0), 0)) + by));
      return Status();
    });
KERNEL(Longer) {
  int by;
  bool fills;
  OP_REQUIRES_OK(ctx, GetAttr("by", &by));
  OP_REQUIRES_OK(ctx, GetAttr("fills", &fills));
  const auto x = ctx->input(0).vec<float>();
  std::vector<float> y(x.data(), x.data() + x.size());
  y.resize(x.size() + by, fills ? 1 : 0);
  Output(ctx, 0, y);
}

// ---- GPU kernels, whose CUDA code is in no file here ----

void LaunchOnGpu(const float* x);
void HelpOnGpu(OpKernelContext* ctx) { LaunchOnGpu(ctx->input(0).flat<float>().data()); }
struct GpuOp : OpKernel {
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* ctx) override;
};
void GpuOp::Compute(OpKernelContext* ctx) { HelpOnGpu(ctx); }

REGISTER_KERNEL_BUILDER(Name("Positives").Device(::tensorflow::DEVICE_GPU).HostMemory("y"), GpuOp);
REGISTER_KERNEL_BUILDER(Name("Reread") . Device ( "GPU" ), GpuOp);
#define REGISTER_ON(device) REGISTER_KERNEL_BUILDER(Name("Longer").Device(DEVICE_##device), GpuOp)
REGISTER_ON(GPU);
