// This header has the context of one call of a kernel. Outputs stay in the context, where they can
// still be replaced, until the call ends.
#pragma once

#include <mutex>

#include "flowexec/cc/op_kernel.h"

namespace tensorflow {

// This holds the tensors of a list argument.
class OpInputList {
 public:
  int size() const { return static_cast<int>(tensors_.size()); }
  const Tensor& operator[](int index) const { return tensors_.at(index); }
  auto begin() const { return tensors_.begin(); }
  auto end() const { return tensors_.end(); }

 private:
  friend class OpKernelContext;
  std::vector<Tensor> tensors_;
};

class OpOutputList;

class OpKernelContext final : public flowexec::KernelContext {
 public:
  OpKernelContext(OpKernel* kernel, TF_OpKernelContext* ctx)
      : KernelContext(*kernel), kernel_(kernel), ctx_(ctx), outputs_(num_outputs()) {
    inputs_.reserve(num_inputs());
    for (int index = 0; index < num_inputs(); ++index) {
      TF_Tensor* handle = nullptr;
      TF_GetInput(ctx, index, &handle, nullptr);
      inputs_.emplace_back(flowexec::Adopted{handle});
    }
  }

  int64 step_id() const { return TF_StepId(ctx_); }
  const OpKernel& op_kernel() const { return *kernel_; }
  DataType input_dtype(int index) const { return input_type(index); }
  DataType expected_output_dtype(int index) const { return output_type(index); }
  template <typename Device>
  const Device& eigen_device() const {
    if constexpr (std::is_same_v<std::remove_cv_t<Device>, Eigen::ThreadPoolDevice>) {
      return eigen_cpu_device();
    } else {
      flowexec::Fail(TF_UNIMPLEMENTED, "a kernel on the CPU asked for another device");
    }
  }
  const Eigen::ThreadPoolDevice& eigen_cpu_device() const { return *device()->eigen_cpu_device(); }
  const Eigen::GpuDevice& eigen_gpu_device() const { return eigen_device<Eigen::GpuDevice>(); }
  Allocator* get_allocator(AllocatorAttributes) const { return cpu_allocator(); }
  AllocatorAttributes input_alloc_attr(int) const { return {}; }
  AllocatorAttributes output_alloc_attr(int) const { return {}; }

  Status status() const {
    std::lock_guard lock(status_mutex_);
    return status_;
  }
  void SetStatus(const Status& status) override {
    std::lock_guard lock(status_mutex_);
    status_.Update(status);
    TF_OpKernelContext_Failure(ctx_, flowexec::CStatus(status));
  }

  // ---- Inputs ----

  const Tensor& input(int index) const {
    flowexec::Require(Alive());
    return inputs_[InputIndex(index)];
  }
  Status input(StringPiece name, const Tensor** tensor) const {
    *tensor = nullptr;
    return ByName(node_->inputs, name, [&](int index) { *tensor = &input(index); });
  }
  bool has_input(int index) const { return FastBoundsCheck(index, num_inputs()); }
  bool input_is_ref(int) const { return false; }
  Status input_list(StringPiece name, OpInputList* list) const {
    int index, stop;
    TF_RETURN_IF_ERROR(InputRange(name, &index, &stop));
    for (list->tensors_.clear(); index < stop; ++index) list->tensors_.push_back(input(index));
    return OkStatus();
  }
  // Fails the call unless all the inputs have one shape.
  bool ValidateInputsAreSameShape(OpKernel*) {
    for (const Tensor& other : inputs_) {
      if (other.IsSameSize(input(0))) continue;
      SetStatus(errors::InvalidArgument("inputs must have one shape, but have ", input(0).shape(),
                                        " and ", other.shape()));
      return false;
    }
    return true;
  }

  // ---- Outputs ----

  Status allocate_output(int index, const TensorShape& shape, Tensor** tensor,
                         AllocatorAttributes = {}) {
    *tensor = nullptr;
    TF_RETURN_IF_ERROR(Alive());
    if (!FastBoundsCheck(index, num_outputs())) {
      return errors::OutOfRange("there is no output ", index, ": the node has ", num_outputs());
    }
    Tensor fresh;
    TF_RETURN_IF_ERROR(Tensor::BuildTensor(output_type(index), shape, &fresh));
    *tensor = &*(outputs_[index] = std::move(fresh));
    return OkStatus();
  }
  Status allocate_output(StringPiece name, const TensorShape& shape, Tensor** tensor,
                         AllocatorAttributes = {}) {
    int index;
    *tensor = nullptr;
    TF_RETURN_IF_ERROR(IndexOf(node_->outputs, name, &index));
    return allocate_output(index, shape, tensor);
  }
  // No input is ever forwarded, as the host may still need it.
  Status forward_input_or_allocate_output(absl::Span<const int>, int index,
                                          const TensorShape& shape, Tensor** tensor,
                                          int* forwarded = nullptr) {
    if (forwarded) *forwarded = -1;
    return allocate_output(index, shape, tensor);
  }
  Status forward_input_or_allocate_output(absl::Span<const StringPiece>, StringPiece name,
                                          const TensorShape& shape, Tensor** tensor) {
    return allocate_output(name, shape, tensor);
  }
  Status forward_input_or_allocate_temp(absl::Span<const int>, DataType dtype,
                                        const TensorShape& shape, Tensor* tensor) {
    return allocate_temp(dtype, shape, tensor);
  }
  bool forward_input_to_output_with_shape(int, int, const TensorShape&, Tensor**) { return false; }
  void forward_ref_input_to_ref_output(int from, int to) { set_output(to, input(from)); }
  void set_output(int index, const Tensor& tensor) {
    flowexec::Require(Alive());
    outputs_[OutputIndex(index)] = tensor;
    // The runtime gets it now, while the kernel may hold the lock that guards the tensor.
    HandOver(index);
  }
  Status set_output(StringPiece name, const Tensor& tensor) {
    return ByName(node_->outputs, name, [&](int index) { set_output(index, tensor); });
  }
  // Returns null if the output is not set yet.
  Tensor* mutable_output(int index) {
    flowexec::Require(Alive());
    auto& output = outputs_[OutputIndex(index)];
    return output ? &*output : nullptr;
  }
  Status output_list(StringPiece name, OpOutputList* list);

 private:
  friend struct flowexec::KernelAdapter;

  Status Alive() const {
    return step_id() ? OkStatus() : errors::FailedPrecondition("this context's call has ended");
  }

  template <typename Action>
  static Status ByName(const FX_Side& side, StringPiece name, Action action) {
    int index;
    TF_RETURN_IF_ERROR(IndexOf(side, name, &index));
    action(index);
    return OkStatus();
  }

  void HandOver(int index) {
    if (const TF_Tensor* own = outputs_[index]->CurrentHandle()) {
      TF_SetOutput(ctx_, index, own, nullptr);
      return;
    }
    flowexec::CStatus status;
    TF_Tensor* handle = outputs_[index]->NewHandle(status);
    if (TF_GetCode(status) == TF_OK) TF_SetOutput(ctx_, index, handle, status);
    TF_DeleteTensor(handle);
    TF_OpKernelContext_Failure(ctx_, status);
  }

  // Passes the outputs to the runtime and drops them here, since the runtime copies an output that
  // has any other handle.
  void HandOverOutputs() {
    for (int index = 0; index < num_outputs(); ++index) {
      if (!outputs_[index]) continue;
      HandOver(index);
      outputs_[index].reset();
    }
  }

  OpKernel* kernel_;
  TF_OpKernelContext* ctx_;
  std::vector<Tensor> inputs_;
  std::vector<std::optional<Tensor>> outputs_;
  mutable std::mutex status_mutex_;
  Status status_;
};

class OpOutputList {
 public:
  int size() const { return stop_ - start_; }
  Tensor* operator[](int item) { return ctx_->mutable_output(Index(item)); }
  DataType expected_output_dtype(int item) const { return ctx_->output_type(Index(item)); }
  void set(int item, const Tensor& tensor) { ctx_->set_output(Index(item), tensor); }
  Status allocate(int item, const TensorShape& shape, Tensor** tensor) {
    return ctx_->allocate_output(Index(item), shape, tensor);
  }

 private:
  friend class OpKernelContext;

  int Index(int item) const {
    if (FastBoundsCheck(item, size())) return start_ + item;
    flowexec::Fail(TF_OUT_OF_RANGE, "there is no item ", item, " in a list of ", size(),
                   " outputs");
  }

  OpKernelContext* ctx_ = nullptr;
  int start_ = 0, stop_ = 0;
};

inline Status OpKernelContext::output_list(StringPiece name, OpOutputList* list) {
  list->ctx_ = this;
  return OutputRange(name, &list->start_, &list->stop_);
}

}  // namespace tensorflow
