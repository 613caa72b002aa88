// This header has the base classes of kernels, and the context in which a kernel is constructed.
#pragma once

#include <functional>

#include "flowexec/cc/device.h"
#include "flowexec/cc/node_info.h"
#include "flowexec/cc/tensor.h"
#include "flowexec/cc/version.h"

namespace tensorflow {

class OpKernelContext;

// Older kernels use this to keep a tensor between calls. Newer ones use a plain Tensor.
class PersistentTensor {
 public:
  PersistentTensor() = default;
  explicit PersistentTensor(const Tensor& tensor) : tensor_(tensor), is_initialized_(true) {}

  Tensor* AccessTensor(const void*) { return &tensor_; }
  bool IsInitialized() const { return is_initialized_; }
  int64 NumElements() const { return tensor_.NumElements(); }

 private:
  Tensor tensor_;
  bool is_initialized_ = false;
};

}  // namespace tensorflow

namespace flowexec {

struct KernelAdapter;

// This is the common base of the contexts of a construction and of a call.
class KernelContext : public NodeInfo {
 public:
  explicit KernelContext(const NodeInfo& node) : NodeInfo(node) {}

  // Only the first failure is kept.
  virtual void SetStatus(const Status& status) = 0;
  void CtxFailure(const Status& status) { SetStatus(status); }
  void CtxFailure(const char*, int, const Status& status) { SetStatus(status); }
  void CtxFailureWithWarning(const Status& status) { SetStatus(status); }
  void CtxFailureWithWarning(const char*, int, const Status& status) { SetStatus(status); }

  Status allocate_temp(tensorflow::DataType dtype, const tensorflow::TensorShape& shape,
                       tensorflow::Tensor* tensor, tensorflow::AllocatorAttributes = {}) {
    return tensorflow::Tensor::BuildTensor(dtype, shape, tensor);
  }
  Status allocate_persistent(tensorflow::DataType dtype, const tensorflow::TensorShape& shape,
                             tensorflow::PersistentTensor* kept, tensorflow::Tensor** tensor,
                             tensorflow::AllocatorAttributes = {}) {
    tensorflow::Tensor fresh;
    TF_RETURN_IF_ERROR(allocate_temp(dtype, shape, &fresh));
    *kept = tensorflow::PersistentTensor(fresh);
    if (tensor) *tensor = kept->AccessTensor(this);
    return {};
  }

  tensorflow::DeviceBase* device() const { return tensorflow::DeviceBase::Cpu(); }
  tensorflow::Env* env() const { return tensorflow::Env::Default(); }

  Status MatchSignature(const tensorflow::DataTypeVector& inputs,
                        const tensorflow::DataTypeVector& outputs) const {
    if (inputs == input_types() && outputs == output_types()) return {};
    return absl::InvalidArgumentError("the kernel was written for other input or output types");
  }

 protected:
  ~KernelContext() = default;
};

}  // namespace flowexec

namespace tensorflow {

class OpKernelConstruction final : public flowexec::KernelContext {
 public:
  explicit OpKernelConstruction(TF_OpKernelConstruction* ctx)
      : KernelContext(NodeInfo(FX_ConstructionNode(ctx))), ctx_(ctx) {}

  const Status& status() const { return status_; }
  void SetStatus(const Status& status) override {
    status_.Update(status);
    TF_OpKernelConstruction_Failure(ctx_, flowexec::CStatus(status));
  }

  NodeDef def() const { return NodeDef(*this); }
  const DeviceType& device_type() const { return device()->type(); }
  int graph_def_version() const { return TF_GRAPH_DEF_VERSION; }

 private:
  TF_OpKernelConstruction* ctx_;
  Status status_;
};

// One instance serves a node for the life of a session, so concurrent steps share it.
class OpKernel : public flowexec::NodeInfo {
 public:
  explicit OpKernel(OpKernelConstruction* ctx)
      : NodeInfo(*ctx), name_(node_->name), op_(node_->op) {}
  TF_DISALLOW_COPY_AND_ASSIGN(OpKernel);
  virtual ~OpKernel() = default;

  virtual void Compute(OpKernelContext* ctx) = 0;

  // Returning true lets the kernel move to a worker thread, and false keeps it inline. If this is
  // not overridden, the kernel counts as expensive until it has been seen to be quick.
  virtual bool IsExpensive() { return leaves_expense_unstated_ = true; }

  const string& name() const { return name_; }
  const string& type_string() const { return op_; }
  NodeDef def() const { return NodeDef(*this); }

 private:
  friend struct flowexec::KernelAdapter;
  string name_, op_;
  bool leaves_expense_unstated_ = false;
};

class AsyncOpKernel : public OpKernel {
 public:
  using DoneCallback = std::function<void()>;
  using OpKernel::OpKernel;

  // Call `done` once, from any thread. If its last copy is destroyed uncalled, the step fails.
  virtual void ComputeAsync(OpKernelContext* ctx, DoneCallback done) = 0;

 private:
  void Compute(OpKernelContext*) final {}
};

}  // namespace tensorflow

#define OP_REQUIRES_ASYNC(ctx, condition, status, done) \
  do {                                                  \
    if (TF_PREDICT_FALSE(!(condition))) {               \
      (ctx)->SetStatus((status));                       \
      (done)();                                         \
      return;                                           \
    }                                                   \
  } while (false)

#define OP_REQUIRES_OK_ASYNC(ctx, status, done)              \
  do {                                                       \
    const ::absl::Status fx_status = (status);               \
    OP_REQUIRES_ASYNC(ctx, fx_status.ok(), fx_status, done); \
  } while (false)

#define OP_REQUIRES(ctx, condition, ...) OP_REQUIRES_ASYNC(ctx, condition, (__VA_ARGS__), [] {})
#define OP_REQUIRES_OK(ctx, ...) OP_REQUIRES_OK_ASYNC(ctx, (__VA_ARGS__), [] {})
