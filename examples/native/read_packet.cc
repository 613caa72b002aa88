// An async kernel. It waits for one packet on a pipe or a socket, and holds up no other node.

#include <unistd.h>

#include <thread>

#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"

using namespace tensorflow;

REGISTER_OP("ReadPacket")
    .Input("descriptor: int32")
    .Output("packet: uint8")
    .Attr("size: int >= 0")
    .SetIsStateful()
    .SetShapeFn([](shape_inference::InferenceContext* c) {
      int64_t size;
      shape_inference::ShapeHandle scalar;
      TF_RETURN_IF_ERROR(c->WithRank(c->input(0), 0, &scalar));
      TF_RETURN_IF_ERROR(c->GetAttr("size", &size));
      c->set_output(0, c->Vector(size));
      return absl::OkStatus();
    })
    .Doc("The next `size` bytes from a file descriptor.");

class ReadPacket : public AsyncOpKernel {
 public:
  explicit ReadPacket(OpKernelConstruction* ctx) : AsyncOpKernel(ctx) {
    OP_REQUIRES_OK(ctx, ctx->GetAttr("size", &size_));
  }

  void ComputeAsync(OpKernelContext* ctx, DoneCallback done) override {
    const int descriptor = ctx->input(0).scalar<int32_t>()();
    Tensor* packet;
    OP_REQUIRES_OK_ASYNC(ctx, ctx->allocate_output(0, {size_}, &packet), done);
    // The kernel, the context and its tensors all last until `done`.
    std::thread([=] {
      for (int64_t filled = 0; filled < size_;) {
        const ssize_t got =
            read(descriptor, packet->flat<uint8_t>().data() + filled, size_ - filled);
        OP_REQUIRES_ASYNC(ctx, got > 0, absl::DataLossError("the packet was cut short"), done);
        filled += got;
      }
      done();
    }).detach();
  }

 private:
  int64_t size_;
};

REGISTER_KERNEL_BUILDER(Name("ReadPacket").Device(DEVICE_CPU), ReadPacket);
