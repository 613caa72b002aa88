/* A kernel for the built-in op Bitcast. Once this is loaded, fx.bitcast runs it instead of the
 * built-in kernel. Its output shares the input's buffer. */

#include "tensorflow/c/kernels.h"

static void bitcast(void* unused, TF_OpKernelContext* ctx) {
  TF_Status* status = TF_NewStatus();
  TF_Tensor* input;
  TF_GetInput(ctx, 0, &input, status);
  TF_DataType type = TF_ExpectedOutputDataType(ctx, 0);
  int64_t from = TF_DataTypeSize(TF_TensorType(input)), to = TF_DataTypeSize(type);

  /* A narrower type adds a last axis, and a wider one uses it up. */
  int64_t dims[65];
  int rank = TF_NumDims(input);
  for (int axis = 0; axis < rank; ++axis) dims[axis] = TF_Dim(input, axis);
  if (from > to) dims[rank++] = from / to;
  if (from < to && (rank == 0 || dims[--rank] != to / from)) {
    TF_SetStatus(status, TF_INVALID_ARGUMENT,
                 "the last axis must make one element of the new type");
  }

  /* Any handle will do as the target: it lets go of its own buffer. */
  TF_Tensor* output = TF_AllocateTensor(type, NULL, 0, to);
  if (TF_GetCode(status) == TF_OK) TF_TensorBitcastFrom(input, type, output, dims, rank, status);
  if (TF_GetCode(status) == TF_OK) TF_SetOutput(ctx, 0, output, status);
  if (TF_GetCode(status) != TF_OK) TF_OpKernelContext_Failure(ctx, status);
  TF_DeleteTensor(input);
  TF_DeleteTensor(output);
  TF_DeleteStatus(status);
}

void TF_InitKernel(void) {
  TF_Status* status = TF_NewStatus();
  TF_KernelBuilder* kernel = TF_NewKernelBuilder("Bitcast", "CPU", NULL, bitcast, NULL);
  TF_RegisterKernelBuilder("Bitcast", kernel, status);
  TF_DeleteStatus(status);
}
