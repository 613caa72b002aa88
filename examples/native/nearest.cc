// For each row of `queries`, the index of the nearest row of `points`. The queries are shared out
// among the device's worker threads.

#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/util/work_sharder.h"

using namespace tensorflow;

REGISTER_OP("Nearest")
    .Input("queries: float")
    .Input("points: float")
    .Output("indices: int64")
    .SetShapeFn([](shape_inference::InferenceContext* c) {
      shape_inference::ShapeHandle queries;
      TF_RETURN_IF_ERROR(c->WithRank(c->input(0), 2, &queries));
      c->set_output(0, c->Vector(c->Dim(queries, 0)));
      return absl::OkStatus();
    });

class NearestOp : public OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* ctx) override {
    const Tensor &queries = ctx->input(0), &points = ctx->input(1);
    OP_REQUIRES(ctx,
                queries.dims() == 2 && points.dims() == 2 && points.dim_size(0) > 0 &&
                    queries.dim_size(1) == points.dim_size(1),
                errors::InvalidArgument("expected two matrices of one width, and some points"));
    Tensor* output;
    OP_REQUIRES_OK(ctx, ctx->allocate_output(0, {queries.dim_size(0)}, &output));

    const int64_t count = points.dim_size(0), width = points.dim_size(1);
    const float *from = queries.flat<float>().data(), *to = points.flat<float>().data();
    auto indices = output->vec<int64_t>();
    const auto search = [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        indices(row) = NearestTo(from + row * width, to, count, width);
      }
    };
    const auto* threads = ctx->device()->tensorflow_cpu_worker_threads();
    const int64_t cycles_per_query = 3 * count * width;
    Shard(threads->num_threads, threads->workers, indices.size(), cycles_per_query, search);
  }

 private:
  static int64_t NearestTo(const float* query, const float* points, int64_t count, int64_t width) {
    int64_t nearest = 0;
    float least = INFINITY;
    for (int64_t point = 0; point < count; ++point) {
      float distance = 0;
      for (int64_t axis = 0; axis < width; ++axis) {
        const float gap = query[axis] - points[point * width + axis];
        distance += gap * gap;
      }
      if (distance < least) {
        least = distance;
        nearest = point;
      }
    }
    return nearest;
  }
};

REGISTER_KERNEL_BUILDER(Name("Nearest").Device(DEVICE_CPU), NearestOp);
