// This header has REGISTER_KERNEL_BUILDER, which gives the runtime three C functions for a class.
#pragma once

#include <atomic>

#include "flowexec/cc/op_kernel_context.h"

namespace flowexec {

struct KernelAdapter {
  using OpKernel = tensorflow::OpKernel;
  using OpKernelContext = tensorflow::OpKernelContext;

  template <typename Class>
  static void* Create(TF_OpKernelConstruction* ctx) {
    tensorflow::OpKernelConstruction construction(ctx);
    std::unique_ptr<OpKernel> kernel(new Class(&construction));
    if (construction.status().ok()) {
      const bool is_expensive = kernel->IsExpensive();
      if (!is_expensive || !kernel->leaves_expense_unstated_) FX_SetExpensive(ctx, is_expensive);
    }
    return kernel.release();
  }

  static void Destroy(void* kernel) { delete static_cast<OpKernel*>(kernel); }

  static void Compute(void* pointer, TF_OpKernelContext* ctx) {
    auto* kernel = static_cast<OpKernel*>(pointer);
    OpKernelContext context(kernel, ctx);
    kernel->Compute(&context);
    context.HandOverOutputs();
  }

  // The copies of a DoneCallback share this, so the context lasts as long as any of them.
  struct PendingCall {
    PendingCall(OpKernel* kernel, TF_OpKernelContext* ctx, TF_AsyncOpKernelDoneCallback* done)
        : context(kernel, ctx), done(done) {}

    ~PendingCall() {
      if (has_ended) return;
      context.SetStatus(absl::InternalError("the kernel dropped `done` without calling it"));
      TF_RunAsyncOpKernelDoneCallback(done);
    }

    void End() {
      if (!has_ended.exchange(true)) {
        context.HandOverOutputs();
        // The inputs are released first, or the runtime would count them as kept by the kernel.
        for (auto& input : context.inputs_) input = {};
      }
      TF_RunAsyncOpKernelDoneCallback(done);
    }

    OpKernelContext context;
    TF_AsyncOpKernelDoneCallback* done;
    std::atomic<bool> has_ended{false};
  };

  static void Start(void* pointer, TF_OpKernelContext* ctx, TF_AsyncOpKernelDoneCallback* done) {
    auto call = std::make_shared<PendingCall>(static_cast<OpKernel*>(pointer), ctx, done);
    // An exception is caught while `call` is held, so that the step reports the exception and not a
    // dropped `done`.
    FX_CallCatching(
        [](void* held) {
          auto& call = *static_cast<std::shared_ptr<PendingCall>*>(held);
          auto* kernel = static_cast<tensorflow::AsyncOpKernel*>(call->context.kernel_);
          kernel->ComputeAsync(&call->context, [call] { call->End(); });
        },
        &call);
  }
};

// Returns whether the text of a kernel's builder has `Device(DEVICE_GPU)` or `Device("GPU")` in it.
constexpr bool IsForGpu(std::string_view builder) {
  const size_t start = builder.rfind("Device");
  if (start == builder.npos) return false;
  std::string_view call = builder.substr(start, builder.find(')', start) - start);
  while (call.back() == ' ') call.remove_suffix(1);
  const std::string_view last = call.substr(call.find_last_of("(: ") + 1);
  return last == "DEVICE_GPU" || last == "\"GPU\"";
}

// This is the builder behind `Name("Op").Device(...)`.
class Name {
 public:
  explicit Name(std::string op) : op_(std::move(op)) {}

  Name& Device(std::string device) {
    device_ = std::move(device);
    return *this;
  }
  Name& Priority(int32_t priority) {
    priority_ = priority;
    return *this;
  }
  Name& HostMemory(std::string argument) {
    on_host_.push_back(std::move(argument));
    return *this;
  }
  Name& TypeConstraint(std::string attr, const tensorflow::DataTypeVector& dtypes) {
    constraints_.emplace_back(std::move(attr), dtypes);
    return *this;
  }
  Name& TypeConstraint(std::string attr, std::initializer_list<tensorflow::DataType> dtypes) {
    return TypeConstraint(std::move(attr), tensorflow::DataTypeVector(dtypes));
  }
  Name& TypeConstraint(std::string attr, tensorflow::DataType dtype) {
    return TypeConstraint(std::move(attr), {dtype});
  }
  template <typename T>
  Name& TypeConstraint(std::string attr) {
    return TypeConstraint(std::move(attr), tensorflow::DataTypeToEnum<T>::value);
  }

  // A GPU kernel is never chosen, so its class is not instantiated. The linker then drops its code,
  // and does not need the CUDA functions that it calls.
  template <bool kIsForGpu, typename Class>
  bool Register() const {
    using A = KernelAdapter;
    const char *op = op_.c_str(), *device = device_.c_str();
    if constexpr (kIsForGpu) {
      return Finish(TF_NewKernelBuilder(op, device, nullptr, nullptr, nullptr));
    } else if constexpr (std::is_base_of_v<tensorflow::AsyncOpKernel, Class>) {
      return Finish(TF_NewAsyncKernelBuilder(op, device, A::Create<Class>, A::Start, A::Destroy));
    } else {
      return Finish(TF_NewKernelBuilder(op, device, A::Create<Class>, A::Compute, A::Destroy));
    }
  }

 private:
  bool Finish(TF_KernelBuilder* builder) const {
    for (const auto& [attr, dtypes] : constraints_) {
      uint64_t mask = 0;
      for (auto dtype : dtypes) mask |= FX_DTYPE_BIT(dtype);
      FX_AllowTypes(builder, attr.c_str(), mask);
    }
    for (const auto& argument : on_host_) TF_KernelBuilder_HostMemory(builder, argument.c_str());
    TF_KernelBuilder_Priority(builder, priority_);
    FX_AllowStrings(builder);
    CStatus status;
    TF_RegisterKernelBuilder(op_.c_str(), builder, status);
    CHECK_OK(status.Import());
    return true;
  }

  std::string op_, device_;
  int32_t priority_ = 0;
  std::vector<std::string> on_host_;
  std::vector<std::pair<std::string, tensorflow::DataTypeVector>> constraints_;
};

}  // namespace flowexec

// This macro ends in a semicolon because the TF_CALL_ lists put none between their items.
#define REGISTER_KERNEL_BUILDER(builder, ...)                        \
  TF_ATTRIBUTE_UNUSED static const bool FX_UNIQUE_NAME(fx_kernel_) = \
      ::flowexec::builder.Register<::flowexec::IsForGpu(TF_STR(builder)), __VA_ARGS__>();
