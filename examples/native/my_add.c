/* The smallest useful op in C: z = x + y, for int32 tensors of one shape. */

#include <string.h>

#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"

static void shaped_like_x(struct TF_ShapeInferenceContext* c, TF_Status* status) {
  struct TF_ShapeHandle* shape = TF_NewShapeHandle();
  TF_ShapeInferenceContextGetInput(c, 0, shape, status);
  TF_ShapeInferenceContextSetOutput(c, 0, shape, status);
  TF_DeleteShapeHandle(shape);
}

static int read_shape(const TF_Tensor* tensor, int64_t* dims) {
  for (int axis = 0; axis < TF_NumDims(tensor); ++axis) dims[axis] = TF_Dim(tensor, axis);
  return TF_NumDims(tensor);
}

static void my_add(void* unused, TF_OpKernelContext* ctx) {
  TF_Status* status = TF_NewStatus();
  TF_Tensor *x, *y, *z = NULL;
  TF_GetInput(ctx, 0, &x, status);
  TF_GetInput(ctx, 1, &y, status);

  int64_t dims[64], other_dims[64];
  int rank = read_shape(x, dims);
  if (rank == read_shape(y, other_dims) && !memcmp(dims, other_dims, rank * sizeof *dims)) {
    z = TF_AllocateOutput(ctx, 0, TF_INT32, dims, rank, TF_TensorByteSize(x), status);
  } else {
    TF_SetStatus(status, TF_INVALID_ARGUMENT, "x and y must have one shape");
  }

  if (z) {
    /* In unsigned arithmetic, an overflow wraps around as it does in NumPy. */
    uint32_t *a = TF_TensorData(x), *b = TF_TensorData(y), *c = TF_TensorData(z);
    for (int64_t left = TF_TensorElementCount(z); left > 0; --left) *c++ = *a++ + *b++;
  } else {
    TF_OpKernelContext_Failure(ctx, status);
  }
  TF_DeleteTensor(x);
  TF_DeleteTensor(y);
  TF_DeleteTensor(z);
  TF_DeleteStatus(status);
}

void TF_InitKernel(void) {
  TF_Status* status = TF_NewStatus();
  struct TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder("MyAdd");
  TF_OpDefinitionBuilderAddInput(op, "x: int32");
  TF_OpDefinitionBuilderAddInput(op, "y: int32");
  TF_OpDefinitionBuilderAddOutput(op, "z: int32");
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, shaped_like_x);
  TF_RegisterOpDefinition(op, status);
  TF_RegisterKernelBuilder("MyAdd", TF_NewKernelBuilder("MyAdd", "CPU", NULL, my_add, NULL),
                           status);
  TF_DeleteStatus(status);
}
