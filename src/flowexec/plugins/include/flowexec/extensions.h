/* This header declares what the C++ layer needs from the runtime beyond the C API. Ops must not use
 * it. plugins/bridge.py mirrors the structs. */
#ifndef FLOWEXEC_EXTENSIONS_H
#define FLOWEXEC_EXTENSIONS_H

#include "tensorflow/c/c_api.h"

FX_BEGIN_C

enum { FX_MAX_RANK = 64, FX_UNKNOWN = -1 };

/* A dimension below FX_UNKNOWN is the host's code for a named one. */
struct TF_ShapeHandle {
  int64_t rank;
  int64_t dims[FX_MAX_RANK];
};

/* ---- Nodes ---- */

/* This is one item of an attr. `number` is an int, a bool, a dtype, a string's length or a shape's
 * rank. */
typedef struct {
  int64_t number;
  double real;
  const void* data; /* a string's bytes, or a shape's dimensions */
} FX_Item;

typedef struct {
  const char* name;
  const char* kind; /* as in a spec string: "int", "type"... */
  bool is_list;
  int count;
  const FX_Item* items;
} FX_Attr;

/* A slot is one input or output tensor, with list arguments flattened. */
typedef struct {
  const char* argument;
  TF_DataType dtype;
  void* numpy_dtype;
} FX_Slot;

typedef struct {
  const char* name;
  int start, stop;
} FX_Argument;

typedef struct {
  int num_slots, num_arguments;
  const FX_Slot* slots;
  const FX_Argument* arguments;
} FX_Side;

typedef struct {
  const char* name;
  const char* op;
  int num_attrs;
  const FX_Attr* attrs;
  FX_Side inputs, outputs;
} FX_Node;

const FX_Node* FX_ConstructionNode(TF_OpKernelConstruction* ctx);
/* Returns the attr of this name, kind and listness, or NULL with `status` set if there is none. */
const FX_Attr* FX_FindAttr(const FX_Node* node, const char* name, const char* kind, bool is_list,
                           TF_Status* status);
const FX_Argument* FX_FindArgument(const FX_Side* side, const char* name, TF_Status* status);

/* ---- Kernels and tensors ---- */

/* Constrains an attr to a set of types, with a bit for each. */
#define FX_DTYPE_BIT(dtype) ((unsigned)(dtype) < 63 ? (uint64_t)1 << (dtype) : 0)
void FX_AllowTypes(TF_KernelBuilder* builder, const char* attr, uint64_t dtypes);
void FX_SetExpensive(TF_OpKernelConstruction* ctx, bool is_expensive);
/* Returns a second handle on the same buffer. */
TF_Tensor* FX_ShareTensor(const TF_Tensor* tensor);
/* Returns a vector of `count` elements of `dtype`, from `start` on, in the same buffer. The
 * elements must exist. */
TF_Tensor* FX_SliceTensor(const TF_Tensor* tensor, TF_DataType dtype, int64_t start, int64_t count);
bool FX_HaveOneBuffer(const TF_Tensor* a, const TF_Tensor* b);
TF_Tensor* FX_AllocateTensor(TF_DataType dtype, const int64_t* dims, int rank, TF_Status* status);
const char* FX_DataTypeName(TF_DataType dtype);

/* ---- Strings ---- */

/* These functions let the runtime handle an array of the C++ layer's strings. Only `assign` can
 * fail, for lack of memory. */
typedef struct {
  size_t size;
  void (*construct)(void* strings, size_t count);
  void (*destroy)(void* strings, size_t count);
  bool (*assign)(void* strings, int64_t index, TF_StringView text);
  TF_StringView (*view)(const void* strings, int64_t index);
} FX_StringType;

/* The C++ layer defines this function. In a library without that layer, it is NULL. */
__attribute__((weak)) const FX_StringType* FX_Strings(void);
void FX_AllowStrings(TF_KernelBuilder* builder);

/* ---- Failures ---- */

/* Returns whether the caller should throw, now that a failure is recorded. On a thread that the
 * library started itself nothing would catch the exception, so there this ends the thread. */
bool FX_Abandon(void);
/* Records a failure that TensorFlow would abort on, and then acts as FX_Abandon does. */
bool FX_Fatal(TF_Code code, const char* message);
/* Fails the load if some sources were compiled with Eigen and others without. */
void FX_NoteEigenUse(bool is_used);

/* ---- Threads ---- */

typedef struct FX_Pool FX_Pool;

/* `destroy` is called once, after `run` or in its place. */
typedef struct {
  void (*run)(void* data);
  void (*destroy)(void* data);
  void* data;
} FX_Closure;

typedef enum {
  FX_FOR_POOL,   /* The task is part of the call that schedules it. */
  FX_FOR_ANYONE, /* The task is part of that call too, and a thread that waits for it may run it. */
  FX_DETACHED,   /* The task belongs to no call, so a call that fails does not wait for it. */
} FX_TaskUse;

FX_Pool* FX_SharedPool(void);
FX_Pool* FX_NewPool(int threads);
/* Waits for the pool's tasks, and then frees it. */
void FX_DeletePool(FX_Pool* pool);
int FX_PoolSize(const FX_Pool* pool);
/* Returns this thread's number in the pool, or -1 if it is not one of the pool's. */
int FX_CurrentThreadId(const FX_Pool* pool);
/* Queues `closure`. Returns false if no thread could run it, and the caller then still owns it. */
bool FX_Schedule(FX_Pool* pool, FX_Closure closure, FX_TaskUse use);
/* Returns whether the call that this thread works for has failed, so that its waits should give
 * up. */
bool FX_IsStopping(void);
/* Decrements `count`, and returns true if it has become zero. */
bool FX_CountDown(int64_t* count);
/* Waits until `count` is zero. Returns false if a task of the same call fails first. */
bool FX_WaitForZero(const int64_t* count);
/* Calls `body` for each block, on this thread and on up to `workers - 1` of the pool's. Returns
 * false if `body` threw. */
bool FX_ParallelFor(FX_Pool* pool, int64_t blocks, int workers,
                    void (*body)(void* data, int64_t block, int worker), void* data);

/* ---- Ops and shapes ---- */

void FX_SetDoc(TF_OpDefinitionBuilder* op, const char* text);
/* Stores a pointer that the op's shape function can get from FX_ShapeState. */
void FX_SetShapeState(TF_OpDefinitionBuilder* op, void* state);
void* FX_ShapeState(TF_ShapeInferenceContext* c);
const FX_Node* FX_ShapeNode(TF_ShapeInferenceContext* c);
/* Returns `a + b`, `a - b`, `a * b` or `a / b`, where either may be a named dimension. */
int64_t FX_CombineDims(TF_ShapeInferenceContext* c, char operation, int64_t a, int64_t b);
/* Returns an input's value, or NULL unless all of it is known before the run. */
TF_Tensor* FX_InputValue(TF_ShapeInferenceContext* c, int index);
/* Sets `result` to what is known of an integer input's elements, read as a shape. */
void FX_InputAsShape(TF_ShapeInferenceContext* c, int index, TF_ShapeHandle* result);

FX_END_C

#endif
