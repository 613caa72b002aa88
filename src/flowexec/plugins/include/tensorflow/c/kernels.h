/* This header declares how to register a kernel, and what it can call as it is constructed and
 * run. */
#ifndef FLOWEXEC_KERNELS_H
#define FLOWEXEC_KERNELS_H

#include "tensorflow/c/tf_tensor.h"

FX_BEGIN_C

typedef struct TF_KernelBuilder TF_KernelBuilder;
typedef struct TF_OpKernelConstruction TF_OpKernelConstruction;
typedef struct TF_OpKernelContext TF_OpKernelContext;
typedef struct TF_AsyncOpKernelDoneCallback TF_AsyncOpKernelDoneCallback;

/* You may define this function. It is called once, after the static initialisers. */
void TF_InitKernel(void);

/* ---- Registering ----
 *
 * `create` runs once for each node and session, and concurrent steps share what it returns.
 * `destroy` gets that back after the last call has ended, or at once if construction failed.
 * Either may be NULL. */

TF_KernelBuilder* TF_NewKernelBuilder(const char* op, const char* device,
                                      void* (*create)(TF_OpKernelConstruction*),
                                      void (*compute)(void* kernel, TF_OpKernelContext*),
                                      void (*destroy)(void* kernel));
/* `start` should return quickly. The call ends with TF_RunAsyncOpKernelDoneCallback. */
TF_KernelBuilder* TF_NewAsyncKernelBuilder(
    const char* op, const char* device, void* (*create)(TF_OpKernelConstruction*),
    void (*start)(void* kernel, TF_OpKernelContext*, TF_AsyncOpKernelDoneCallback*),
    void (*destroy)(void* kernel));

/* A GPU kernel is never chosen, so these wrappers drop its functions. Once an optimising compiler
 * has inlined them, nothing refers to those functions, and the linker does not need the CUDA
 * functions that they call. */
#define FX_DROPPING_GPU_KERNELS(name, New, ...)                                            \
  static __inline__ __attribute__((always_inline)) TF_KernelBuilder* name(                 \
      const char* op, const char* device, void* (*create)(TF_OpKernelConstruction*),       \
      void (*run)(void*, __VA_ARGS__), void (*destroy)(void*)) {                           \
    if (device && __builtin_strcmp(device, "GPU") == 0) return New(op, device, 0, 0, 0);   \
    return New(op, device, create, run, destroy);                                          \
  }
FX_DROPPING_GPU_KERNELS(FX_NewKernelBuilder, TF_NewKernelBuilder, TF_OpKernelContext*)
FX_DROPPING_GPU_KERNELS(FX_NewAsyncKernelBuilder, TF_NewAsyncKernelBuilder, TF_OpKernelContext*,
                        TF_AsyncOpKernelDoneCallback*)
#define TF_NewKernelBuilder FX_NewKernelBuilder
#define TF_NewAsyncKernelBuilder FX_NewAsyncKernelBuilder

/* Restricts the kernel to nodes whose attr is `dtype`. */
void TF_KernelBuilder_TypeConstraint(TF_KernelBuilder* builder, const char* attr,
                                     TF_DataType dtype, TF_Status* status);
void TF_KernelBuilder_HostMemory(TF_KernelBuilder* builder, const char* argument);
/* Of the kernels that fit a node, the one with the highest priority wins. The default is 0. */
void TF_KernelBuilder_Priority(TF_KernelBuilder* builder, int32_t priority);
/* Takes ownership of the builder. fx.load_op_library raises any fault in what it describes. */
void TF_RegisterKernelBuilder(const char* name, TF_KernelBuilder* builder, TF_Status* status);
/* Frees a builder that will not be registered. */
void TF_DeleteKernelBuilder(TF_KernelBuilder* builder);

/* ---- Constructing ----
 *
 * A missing attr is TF_NOT_FOUND, and one of another kind TF_INVALID_ARGUMENT. Lists and strings
 * are cut to the room given, and strings get no terminator. */

TF_StringView TF_OpKernelConstruction_GetName(TF_OpKernelConstruction* ctx);
/* Fails the construction. Only the first failure is kept. */
void TF_OpKernelConstruction_Failure(TF_OpKernelConstruction* ctx, TF_Status* status);
bool TF_OpKernelConstruction_HasAttr(TF_OpKernelConstruction* ctx, const char* attr,
                                     TF_Status* status);
/* Sets `items` to the length of a list attr, and otherwise to -1. Sets `bytes` to the total length
 * of the attr's strings, or the total rank of its shapes, and to -1 if it has neither. */
void TF_OpKernelConstruction_GetAttrSize(TF_OpKernelConstruction* ctx, const char* attr,
                                         int32_t* items, int32_t* bytes, TF_Status* status);

#define FX_ATTR_GETTERS(Kind, type)                                                          \
  void TF_OpKernelConstruction_GetAttr##Kind(TF_OpKernelConstruction* ctx, const char* attr, \
                                             type* value, TF_Status* status);                \
  void TF_OpKernelConstruction_GetAttr##Kind##List(TF_OpKernelConstruction* ctx,             \
                                                   const char* attr, type* values, int room, \
                                                   TF_Status* status)
FX_ATTR_GETTERS(Type, TF_DataType);
FX_ATTR_GETTERS(Int32, int32_t);
FX_ATTR_GETTERS(Int64, int64_t);
FX_ATTR_GETTERS(Float, float);
FX_ATTR_GETTERS(Bool, TF_Bool);
#undef FX_ATTR_GETTERS

void TF_OpKernelConstruction_GetAttrString(TF_OpKernelConstruction* ctx, const char* attr,
                                           char* text, size_t room, TF_Status* status);
/* Packs the strings into `storage`, and points `strings` at them. */
void TF_OpKernelConstruction_GetAttrStringList(TF_OpKernelConstruction* ctx, const char* attr,
                                               char** strings, size_t* lengths, int room,
                                               void* storage, size_t storage_size,
                                               TF_Status* status);

/* ---- Computing ----
 *
 * A bad index is TF_OUT_OF_RANGE; in a function without a status, it fails the step. Once its call
 * has ended, a context answers TF_FAILED_PRECONDITION or 0. */

int TF_NumInputs(TF_OpKernelContext* ctx);
int TF_NumOutputs(TF_OpKernelContext* ctx);
TF_DataType TF_InputDatatype(TF_OpKernelContext* ctx, int index);
TF_DataType TF_ExpectedOutputDataType(TF_OpKernelContext* ctx, int index);
/* Both of these return the step's id. */
int64_t TF_StepId(TF_OpKernelContext* ctx);
int64_t TF_GetStepId(TF_OpKernelContext* ctx);
/* Returns the node's name. */
TF_StringView TF_GetOpKernelName(TF_OpKernelContext* ctx);

typedef struct TF_InputRange_Args {
  size_t struct_size;
  void* priv;
  int start, stop;
  TF_Status* status;
} TF_InputRange_Args;

#define TF_InputRange_Args_STRUCT_SIZE TF_OFFSET_OF_END(TF_InputRange_Args, status)

/* Sets `range` to the indexes of the named input argument, from `start` up to but not including
 * `stop`. */
void TF_InputRange(TF_OpKernelContext* ctx, const char* argument, TF_InputRange_Args* range);
void TF_GetInput(TF_OpKernelContext* ctx, int index, TF_Tensor** tensor, TF_Status* status);

/* The output shares the tensor's buffer until the call ends. It is copied then if you still have a
 * handle on that buffer, or if the memory is your own. The handle is still yours to delete. */
void TF_SetOutput(TF_OpKernelContext* ctx, int index, const TF_Tensor* tensor, TF_Status* status);
/* Allocates a tensor as TF_AllocateTensor does, and sets it as an output. */
TF_Tensor* TF_AllocateOutput(TF_OpKernelContext* ctx, int index, TF_DataType dtype,
                             const int64_t* dims, int num_dims, size_t len, TF_Status* status);
/* Always allocates, and sets `forwarded` to -1, as the host may still need any input. */
TF_Tensor* TF_ForwardInputOrAllocateOutput(TF_OpKernelContext* ctx, const int* candidates,
                                           int num_candidates, int index, const int64_t* dims,
                                           int num_dims, int* forwarded, TF_Status* status);
TF_Tensor* TF_AllocateTemp(TF_OpKernelContext* ctx, TF_DataType dtype, const int64_t* dims,
                           int num_dims, TF_AllocatorAttributes* attributes, TF_Status* status);

/* Fails the step when the call ends. Only the first failure is kept. */
void TF_OpKernelContext_Failure(TF_OpKernelContext* ctx, TF_Status* status);
/* Ends an async call, from any thread. Calling it again is reported on stderr, and ignored. */
void TF_RunAsyncOpKernelDoneCallback(TF_AsyncOpKernelDoneCallback* done);

FX_END_C

#endif
