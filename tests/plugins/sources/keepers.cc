// Kernels that keep tensors between steps, in both APIs, and ones that report alignment.
#include <thread>

#include "support.h"
#include "tensorflow/core/framework/op_kernel.h"

using namespace tensorflow;

// The sum of every x so far, which is kept and output as `how` says. If x starts with a negative
// number, the call waits at `gate` once it has set its output and released its lock.
#define TOTAL_OP(name)                                                                  \
  REGISTER_OP(name).Input("x: int32").Output("y: int32").Attr("how: string")            \
      .Attr("gate: int = -1").SetShapeFn(shape_inference::UnchangedShape)
TOTAL_OP("KeptTotal");
TOTAL_OP("KeptTotalLater");

constexpr int64_t kSize = 16;

static void Add(void* total, const Tensor& x) {
  for (int i = 0; i < kSize; ++i) static_cast<int32*>(total)[i] += x.flat<int32>()(i);
}

class Total {
 public:
  explicit Total(OpKernelConstruction* ctx) : kept_(DT_INT32, {2, kSize}) {
    OP_REQUIRES_OK(ctx, ctx->GetAttr("how", &how_));
    OP_REQUIRES_OK(ctx, ctx->GetAttr("gate", &gate_));
    kept_.flat<int32>().setZero();
    row_ = tensor::DeepCopy(kept_.SubSlice(0));
  }

  void Update(OpKernelContext* ctx) {
    const Tensor& x = ctx->input(0);
    {
      std::lock_guard lock(mutex_);
      AddAndOutput(ctx, x);
      ++calls_;
    }
    if (gate_ >= 0 && x.flat<int32>()(0) < 0) wait_at(gate_, 'a');
  }

 private:
  void AddAndOutput(OpKernelContext* ctx, const Tensor& x) {
    Tensor view, *y;
    if (how_ == "add, then set") {
      Add(row_.data(), x);
      ctx->set_output(0, row_);
    } else if (how_ == "set, then add") {
      ctx->set_output(0, row_);
      Add(row_.data(), x);
    } else if (how_ == "slice") {
      Add(kept_.flat<int32>().data() + kSize, x);
      ctx->set_output(0, kept_.SubSlice(1));
    } else if (how_ == "bitcast") {
      OP_REQUIRES_OK(ctx, view.BitcastFrom(row_, DT_INT8, {4, kSize}));
      row_ = view;
      Add(row_.data(), x);
      OP_REQUIRES_OK(ctx, view.BitcastFrom(row_, DT_INT32, {kSize}));
      ctx->set_output(0, view);
    } else if (how_ == "own memory") {
      Add(own_, x);
      const auto keep = [](void*, size_t, void*) {};
      ctx->set_output(
          0, Tensor::Adopt(TF_NewTensor(TF_INT32, &kSize, 1, own_, sizeof own_, keep, nullptr)));
    } else if (how_ == "allocated output" && calls_ == 0) {
      OP_REQUIRES_OK(ctx, ctx->allocate_output(0, {kSize}, &y));
      y->flat<int32>() = x.flat<int32>();
      row_ = *y;
    } else if (how_ == "first input" && calls_ == 0) {
      ctx->set_output(0, row_ = x);
    } else {
      Add(row_.data(), x);
      ctx->set_output(0, row_);
    }
  }

  string how_;
  int gate_, calls_ = 0;
  std::mutex mutex_;
  Tensor kept_, row_;
  alignas(64) int32 own_[kSize] = {};
};

struct KeptTotal : OpKernel {
  explicit KeptTotal(OpKernelConstruction* ctx) : OpKernel(ctx), total(ctx) {}
  void Compute(OpKernelContext* ctx) override { total.Update(ctx); }
  Total total;
};
REGISTER_KERNEL_BUILDER(Name("KeptTotal").Device(DEVICE_CPU), KeptTotal);

struct KeptTotalLater : AsyncOpKernel {
  explicit KeptTotalLater(OpKernelConstruction* ctx) : AsyncOpKernel(ctx), total(ctx) {}
  void ComputeAsync(OpKernelContext* ctx, DoneCallback done) override {
    std::thread([=] { total.Update(ctx), done(); }).detach();
  }
  Total total;
};
REGISTER_KERNEL_BUILDER(Name("KeptTotalLater").Device(DEVICE_CPU), KeptTotalLater);

// The same sum through the C API, in the tensor that the first call allocated as its output.
static void total_in_c(void* state, TF_OpKernelContext* ctx) {
  TF_Tensor *x, **total = static_cast<TF_Tensor**>(state);
  if (*total == nullptr) {
    *total = TF_AllocateOutput(ctx, 0, TF_INT32, &kSize, 1, 4 * kSize, nullptr);
    memset(TF_TensorData(*total), 0, 4 * kSize);
  }
  TF_GetInput(ctx, 0, &x, nullptr);
  Add(TF_TensorData(*total), Tensor::Adopt(x));
  TF_SetOutput(ctx, 0, *total, nullptr);
}

TOTAL_OP("KeptTotalInC");
void TF_InitKernel() {
  const auto create = [](TF_OpKernelConstruction*) -> void* { return new TF_Tensor*(); };
  const auto destroy = [](void* state) {
    TF_DeleteTensor(*static_cast<TF_Tensor**>(state));
    delete static_cast<TF_Tensor**>(state);
  };
  implement(TF_NewKernelBuilder("KeptTotalInC", "CPU", create, total_in_c, destroy));
}

// Serves two calls at once, from one kept tensor: it sets both outputs, and then fills them with x.
REGISTER_OP("InPairs").Input("x: int32").Output("y: int32");
struct InPairs : AsyncOpKernel {
  explicit InPairs(OpKernelConstruction* ctx) : AsyncOpKernel(ctx), rows(DT_INT32, {2}) {}
  void ComputeAsync(OpKernelContext* ctx, DoneCallback done) override {
    waiting.emplace_back(ctx, done);
    if (waiting.size() < 2) return;
    std::thread([this, calls = std::exchange(waiting, {})] {
      int32 xs[2];
      for (int i : {0, 1}) calls[i].first->set_output(0, rows.SubSlice(i));
      for (int i : {0, 1}) xs[i] = calls[i].first->input(0).scalar<int32>()();
      for (int i : {0, 1}) rows.SubSlice(i).scalar<int32>()() = xs[i];
      for (auto& call : calls) call.second();
    }).detach();
  }
  std::vector<std::pair<OpKernelContext*, DoneCallback>> waiting;
  Tensor rows;
};
REGISTER_KERNEL_BUILDER(Name("InPairs").Device(DEVICE_CPU), InPairs);

// x without its first element, and for x, that and a tensor over unaligned memory: the address,
// and what IsAligned says.
#define TAIL_OP(name)                                                           \
  REGISTER_OP(name).Input("x: int32").Output("tail: int32").Output("facts: int64") \
      .SetShapeFn([](shape_inference::InferenceContext* c) {                    \
        shape_inference::DimensionHandle size;                                  \
        TF_RETURN_IF_ERROR(c->Subtract(c->Dim(c->input(0), 0), 1, &size));      \
        c->set_output(0, c->Vector(size));                                      \
        c->set_output(1, c->Matrix(3, 2));                                      \
        return OkStatus();                                                      \
      })
TAIL_OP("Tail");
TAIL_OP("TailLater");

static void OutputTail(OpKernelContext* ctx) {
  alignas(64) static int32 own[kSize + 1];
  const Tensor &x = ctx->input(0), tail = x.Slice(1, x.dim_size(0));
  CHECK(tail.SharesBufferWith(x));
  TF_Tensor* made = TF_NewTensor(TF_INT32, &kSize, 1, own + 1, 4 * kSize, nullptr, nullptr);
  const Tensor seen[] = {x, tail, Tensor::Adopt(made)};
  Tensor* facts;
  OP_REQUIRES_OK(ctx, ctx->allocate_output(1, {3, 2}, &facts));
  for (int i : {0, 1, 2}) {
    facts->matrix<int64>()(i, 0) = reinterpret_cast<intptr_t>(seen[i].data());
    facts->matrix<int64>()(i, 1) = seen[i].IsAligned();
  }
  ctx->set_output(0, tail);
}

struct Tail : OpKernel {
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* ctx) override { OutputTail(ctx); }
};
REGISTER_KERNEL_BUILDER(Name("Tail").Device(DEVICE_CPU), Tail);

struct TailLater : AsyncOpKernel {
  using AsyncOpKernel::AsyncOpKernel;
  void ComputeAsync(OpKernelContext* ctx, DoneCallback done) override { OutputTail(ctx), done(); }
};
REGISTER_KERNEL_BUILDER(Name("TailLater").Device(DEVICE_CPU), TailLater);

// An async kernel whose output is its own address.
REGISTER_OP("OwnAddress").Output("address: int64");
struct OwnAddress : AsyncOpKernel {
  using AsyncOpKernel::AsyncOpKernel;
  void ComputeAsync(OpKernelContext* ctx, DoneCallback done) override {
    Tensor* y;
    OP_REQUIRES_OK_ASYNC(ctx, ctx->allocate_output(0, {}, &y), done);
    y->scalar<int64>()() = reinterpret_cast<intptr_t>(y->data());
    done();
  }
};
REGISTER_KERNEL_BUILDER(Name("OwnAddress").Device(DEVICE_CPU), OwnAddress);
