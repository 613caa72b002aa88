/* Kernels that do as their attr `act` says, well or badly. */
#include <pthread.h>
#include <stdatomic.h>

#include "support.h"

static atomic_long live_kernels, live_buffers, initialisations;

typedef struct {
  char act[32];
  int32_t gate;
  TF_Tensor* kept;
} Actor;

#define IS(name) (strcmp(actor->act, name) == 0)

static void* create(TF_OpKernelConstruction* ctx) {
  TF_Status* s = TF_NewStatus();
  Actor* actor = calloc(1, sizeof *actor);
  ++live_kernels;
  TF_OpKernelConstruction_GetAttrString(ctx, "act", actor->act, sizeof actor->act - 1, s);
  TF_OpKernelConstruction_GetAttrInt32(ctx, "gate", &actor->gate, s);
  if (IS("refuse to be made")) {
    TF_SetStatus(s, TF_UNAVAILABLE, "no licence");
    TF_OpKernelConstruction_Failure(ctx, s);
    TF_SetStatus(s, TF_INTERNAL, "a later failure");
    TF_OpKernelConstruction_Failure(ctx, s);
  }
  TF_DeleteStatus(s);
  return actor;
}

static void destroy(void* pointer) {
  Actor* actor = pointer;
  TF_DeleteTensor(actor->kept);
  free(actor);
  --live_kernels;
}

static void give_back(void* data, size_t len, void* block) {
  free(block);
  --live_buffers;
}

/* x + 1, in memory of our own, `offset` bytes into an aligned block. */
static TF_Tensor* incremented(const TF_Tensor* x, int offset, size_t missing) {
  int64_t count = TF_TensorElementCount(x);
  char* block = aligned_alloc(64, (count * 4 + offset) / 64 * 64 + 64);
  ++live_buffers;
  for (int64_t i = 0; i < count; ++i) {
    int32_t next = ((int32_t*)TF_TensorData(x))[i] + 1;
    memcpy(block + offset + 4 * i, &next, 4);
  }
  return TF_NewTensor(TF_INT32, &count, 1, block + offset, count * 4 - missing, give_back, block);
}

static void act(void* pointer, TF_OpKernelContext* ctx) {
  Actor* actor = pointer;
  TF_Status* s = TF_NewStatus();
  TF_Tensor *x = NULL, *y = NULL;
  TF_GetInput(ctx, 0, &x, s);
  int64_t count = TF_TensorElementCount(x), more = count + 1, huge = (int64_t)1 << 58,
          negative = -1;
  if (actor->gate >= 0) wait_at(actor->gate, 'a');

  if (IS("pass")) TF_SetOutput(ctx, 0, x, s);
  if (IS("report")) wait_at(actor->gate, *(int32_t*)TF_TensorData(x)), TF_SetOutput(ctx, 0, x, s);
  if (IS("increment")) TF_SetOutput(ctx, 0, y = incremented(x, 0, 0), s);
  if (IS("increment unaligned")) TF_SetOutput(ctx, 0, y = incremented(x, 1, 0), s);
  if (IS("increment short")) TF_SetOutput(ctx, 0, y = incremented(x, 0, 1), s);
  if (IS("lag")) {
    TF_SetOutput(ctx, 0, actor->kept ? actor->kept : x, s);
    y = actor->kept, actor->kept = x, x = NULL;
  }
  if (IS("zero in place")) {
    int candidate = 0, forwarded = 7;
    y = TF_ForwardInputOrAllocateOutput(ctx, &candidate, 1, 0, &count, 1, &forwarded, s);
    for (int64_t i = 0; i < count; ++i) ((int32_t*)TF_TensorData(y))[i] = forwarded + 1;
  }
  if (IS("wrong dtype")) {
    y = TF_AllocateOutput(ctx, 0, TF_INT8, &count, 1, 0, s);
    memset(TF_TensorData(y), 0, count * 4);
  }
  if (IS("wrong shape")) y = TF_AllocateOutput(ctx, 0, TF_INT32, &more, 1, 0, s);
  if (IS("no such output")) y = TF_AllocateOutput(ctx, 1, TF_INT32, &count, 1, 0, s);
  if (IS("too large")) y = TF_AllocateOutput(ctx, 0, TF_INT32, &huge, 1, 0, s);
  if (IS("negative size")) y = TF_AllocateOutput(ctx, 0, TF_INT32, &negative, 1, 0, s);
  if (IS("string tensor")) y = TF_AllocateTensor(TF_STRING, &count, 1, 0);
  if (IS("no such axis")) TF_Dim(x, 5), TF_SetOutput(ctx, 0, x, s);
  if (IS("no such dtype")) TF_ExpectedOutputDataType(ctx, 3), TF_SetOutput(ctx, 0, x, s);
  if (IS("null tensor")) TF_NumDims(NULL), TF_SetOutput(ctx, 0, x, s);
  if (IS("outgrow")) TF_SetShape(x, &more, 1), TF_SetOutput(ctx, 0, x, s);
  if (IS("fail twice")) fail(ctx, TF_DATA_LOSS, "first %s \xff"), fail(ctx, TF_ABORTED, "second");
  if (IS("register late")) {
    TF_RegisterOpDefinition(TF_NewOpDefinitionBuilder("Late"), s);
  }
  TF_OpKernelContext_Failure(ctx, s);
  TF_DeleteTensor(x), TF_DeleteTensor(y), TF_DeleteStatus(s);
}

typedef struct {
  Actor* actor;
  TF_OpKernelContext* ctx;
  TF_AsyncOpKernelDoneCallback* done;
} Job;

static void* act_then_end(void* pointer) {
  Job job = *(Job*)pointer;
  free(pointer);
  act(job.actor, job.ctx);
  int gate = job.actor->gate;
  TF_RunAsyncOpKernelDoneCallback(job.done);
  if (gate < 0) return NULL;

  /* The test decides when to misuse the dead call, and hears the status that this gives. */
  wait_at(gate, 'd');
  TF_Status* s = TF_NewStatus();
  TF_Tensor* x = NULL;
  TF_GetInput(job.ctx, 0, &x, s);
  fail(job.ctx, TF_ABORTED, "too late");
  char code = TF_StepId(job.ctx) || x ? '!' : TF_GetCode(s);
  TF_DeleteStatus(s);
  wait_at(gate, code);
  close(gate);
  return NULL;
}

static void act_later(void* pointer, TF_OpKernelContext* ctx, TF_AsyncOpKernelDoneCallback* done) {
  Job* job = malloc(sizeof *job);
  *job = (Job){pointer, ctx, done};
  pthread_t thread;
  pthread_create(&thread, NULL, act_then_end, job);
  pthread_detach(thread);
}

static void act_and_end_twice(void* actor, TF_OpKernelContext* ctx,
                              TF_AsyncOpKernelDoneCallback* done) {
  act(actor, ctx);
  TF_RunAsyncOpKernelDoneCallback(done);
  TF_RunAsyncOpKernelDoneCallback(done);
}

static void observe(void* unused, TF_OpKernelContext* ctx) {
  put(ctx, 0, live_kernels), put(ctx, 1, live_buffers), put(ctx, 2, initialisations);
  put(ctx, 3, TF_StepId(ctx));
}

static void where(void* unused, TF_OpKernelContext* ctx) {
  TF_Tensor* x;
  TF_GetInput(ctx, 0, &x, NULL);
  put(ctx, 0, (intptr_t)TF_TensorData(x)), put(ctx, 1, (int64_t)pthread_self());
  TF_DeleteTensor(x);
}

static void a_vector(TF_ShapeInferenceContext* c, TF_Status* s) {
  TF_ShapeHandle* x = TF_NewShapeHandle();
  TF_ShapeInferenceContextGetInput(c, 0, x, s);
  TF_ShapeInferenceContextWithRank(c, x, 1, x, s);
  if (TF_GetCode(s) == TF_OK) TF_ShapeInferenceContextSetOutput(c, 0, x, s);
  TF_DeleteShapeHandle(x);
}

void TF_InitKernel(void) {
  ++initialisations;
  const char* names[] = {"CAct", "CActLater", "CActTwice"};
  for (int i = 0; i < 3; ++i) {
    DEFINE(names[i], a_vector, "<x: int32", ">y: int32", "@act: string = 'pass'",
           "@gate: int = -1");
  }
  implement(TF_NewKernelBuilder("CAct", "CPU", create, act, destroy));
  implement(TF_NewAsyncKernelBuilder("CActLater", "CPU", create, act_later, destroy));
  implement(TF_NewAsyncKernelBuilder("CActTwice", "CPU", create, act_and_end_twice, destroy));
  DEFINE("CObserve", NULL, ">kernels: int64", ">buffers: int64", ">inits: int64", ">step: int64");
  implement(TF_NewKernelBuilder("CObserve", "CPU", NULL, observe, NULL));
  DEFINE("CWhere", NULL, "<x: T", ">address: int64", ">thread: int64", "@T: type");
  implement(TF_NewKernelBuilder("CWhere", "CPU", NULL, where, NULL));
  DEFINE("CText", NULL, "<x: string", ">address: int64", ">thread: int64");
  implement(TF_NewKernelBuilder("CText", "CPU", NULL, where, NULL));
}
