/* Passes its input on less 1, unless that input's first element asks for something else. */
#include "support.h"

enum { FAIL = -1, GROW = -11, OTHER_DTYPE = -21, NO_OUTPUT = -31, USE_OLD_CONTEXT = -41 };

static void compute(void* unused, TF_OpKernelContext* ctx) {
  static TF_OpKernelContext* previous;
  TF_Status* s = TF_NewStatus();
  TF_Tensor *x = NULL, *y = NULL;
  TF_GetInput(ctx, 0, &x, s);
  int32_t mood = *(int32_t*)TF_TensorData(x);
  int64_t count = TF_TensorElementCount(x) + (mood == GROW);
  TF_DataType dtype = mood == OTHER_DTYPE ? TF_FLOAT : TF_INT32;
  if (mood == FAIL) fail(ctx, TF_DATA_LOSS, "as asked");
  if (mood != NO_OUTPUT) {
    y = TF_AllocateOutput(mood == USE_OLD_CONTEXT ? previous : ctx, 0, dtype, &count, 1, 0, s);
  }
  for (int64_t i = 0; y && i < count; ++i) ((int32_t*)TF_TensorData(y))[i] = mood - 1;
  previous = ctx;
  TF_OpKernelContext_Failure(ctx, s);
  TF_DeleteTensor(x), TF_DeleteTensor(y), TF_DeleteStatus(s);
}

static void unchanged(TF_ShapeInferenceContext* ctx, TF_Status* s) {
  TF_ShapeHandle* shape = TF_NewShapeHandle();
  TF_ShapeInferenceContextGetInput(ctx, 0, shape, s);
  TF_ShapeInferenceContextSetOutput(ctx, 0, shape, s);
  TF_DeleteShapeHandle(shape);
}

void TF_InitKernel(void) {
  DEFINE("Moody", unchanged, "<x: int32", ">y: int32");
  implement(TF_NewKernelBuilder("Moody", "CPU", NULL, compute, NULL));
}
