/* Shared by the C sources of the tests. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef struct TF_OpDefinitionBuilder TF_OpDefinitionBuilder;
typedef struct TF_ShapeInferenceContext TF_ShapeInferenceContext;
typedef struct TF_ShapeHandle TF_ShapeHandle;
typedef struct TF_DimensionHandle TF_DimensionHandle;

#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"

/* Each spec starts with < for an input, > for an output or @ for an attr. */
#define DEFINE(name, infer, ...) define(name, infer, (const char*[]){__VA_ARGS__, NULL})

static inline void define(const char* name, void (*infer)(TF_ShapeInferenceContext*, TF_Status*),
                          const char** specs) {
  TF_Status* status = TF_NewStatus();
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder(name);
  for (; *specs; ++specs) {
    if (**specs == '<') TF_OpDefinitionBuilderAddInput(op, *specs + 1);
    if (**specs == '>') TF_OpDefinitionBuilderAddOutput(op, *specs + 1);
    if (**specs == '@') TF_OpDefinitionBuilderAddAttr(op, *specs + 1);
  }
  TF_OpDefinitionBuilderSetIsStateful(op, true);
  if (infer) TF_OpDefinitionBuilderSetShapeInferenceFunction(op, infer);
  TF_RegisterOpDefinition(op, status);
  TF_DeleteStatus(status);
}

static inline void implement(TF_KernelBuilder* kernel) {
  TF_Status* status = TF_NewStatus();
  TF_RegisterKernelBuilder("kernel", kernel, status);
  TF_DeleteStatus(status);
}

static inline void put(TF_OpKernelContext* ctx, int index, int64_t value) {
  TF_Status* status = TF_NewStatus();
  TF_Tensor* out = TF_AllocateOutput(ctx, index, TF_INT64, NULL, 0, sizeof value, status);
  if (out) *(int64_t*)TF_TensorData(out) = value;
  TF_DeleteTensor(out);
  TF_DeleteStatus(status);
}

static inline void fail(TF_OpKernelContext* ctx, TF_Code code, const char* message) {
  TF_Status* status = TF_NewStatus();
  TF_SetStatus(status, code, message);
  TF_OpKernelContext_Failure(ctx, status);
  TF_DeleteStatus(status);
}

/* Says that it has arrived, with `news`, then blocks until the test opens the gate. */
static inline void wait_at(int gate, char news) {
  if (write(gate, &news, 1) != 1 || read(gate, &news, 1) < 0) return; /* The test has ended. */
}
