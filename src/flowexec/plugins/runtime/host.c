/* This file has the entry points. They and the one in scripts.c are all that a library exports. The
 * host calls them with the GIL held, and they raise a failure as a Python exception. */

/* The host looks for this text before it runs any of a library's code. Raise the number, here and
 * in plugins/bridge.py, with any change to these functions or to a struct that both sides read, and
 * with any fix without which a library gives wrong results. */
const char flowexec_abi[] = "flowexec op library, ABI 4;";

static bool guarded_without_gil(FirstFailure* failure, void (*body)(void*), void* data) {
  void* thread = python.PyEval_SaveThread();
  bool returned = guarded(failure, body, data);
  python.PyEval_RestoreThread(thread);
  return returned;
}

/* ---- Loading ---- */

/* initialisers.ld hides the static initialisers from dlopen, where nothing could catch what they
 * throw. In a library that was linked without it, they have run already, and these two addresses
 * are equal. */
typedef void (*Initialiser)(void);
__attribute__((weak, visibility("hidden"))) extern const Initialiser fx_initialisers[];
__attribute__((weak, visibility("hidden"))) extern const Initialiser fx_initialisers_end[];

/* A library's own TF_InitKernel overrides this one. An undefined weak symbol would not do, since it
 * is not NULL under gold. */
__attribute__((weak, visibility("hidden"))) void TF_InitKernel(void) {}

static void initialise(void* unused) {
  (void)unused;
  size_t bytes = (uintptr_t)fx_initialisers_end - (uintptr_t)fx_initialisers;
  for (size_t index = 0; index < bytes / sizeof(Initialiser); ++index) fx_initialisers[index]();
  registered_statically = registrations;
  if (load_failure == NULL) TF_InitKernel();
}

/* Runs the library's initialisers once, and returns what they registered. */
const Registration* flowexec_load(const Python* functions, Threading* shared) {
  if (!is_loaded) {
    python = *functions;
    threading = shared;
    /* -ffast-math links in an initialiser that would have NumPy flush tiny floats to zero. */
    fenv_t arithmetic;
    fegetenv(&arithmetic);
    guarded(&load_failure, initialise, NULL);
    fesetenv(&arithmetic);
    is_loaded = true;
  }
  TF_Status* failure = load_failure;
  if (failure) python.PyErr_Format(python.errors[failure->code], "%s", failure->message);
  return registrations;
}

/* ---- Shapes ---- */

typedef struct {
  Inference* context;
  TF_Status status;
} ShapeJob;

static void run_shape_function(void* pointer) {
  ShapeJob* job = pointer;
  job->context->op->infer(job->context, &job->status);
}

void flowexec_infer(Inference* context) {
  FirstFailure failure = NULL;
  ShapeJob job = {context, {0}};
  guarded(&failure, run_shape_function, &job);
  note_failure(&failure, job.status.code, job.status.message);
  free(job.status.message);
  free_orphans();
  raise_failure(&failure);
}

/* ---- The life of a kernel ---- */

static void run_create(void* pointer) {
  Kernel* kernel = pointer;
  if (kernel->functions->create) kernel->state = kernel->functions->create(kernel);
}

static void run_destroy(void* pointer) {
  Kernel* kernel = pointer;
  if (kernel->functions->destroy) kernel->functions->destroy(kernel->state);
}

void flowexec_destroy(Kernel* kernel) {
  guarded_without_gil(NULL, run_destroy, kernel);
  TF_DeleteStatus(kernel->failure);
  free(kernel);
  free_orphans();
}

Kernel* flowexec_create(const Registration* functions, const FX_Node* node) {
  Kernel* kernel = or_abort(malloc(sizeof *kernel));
  *kernel = (Kernel){.expense = EXPENSE_UNSTATED, .functions = functions, .node = node};
  bool returned = guarded_without_gil(&kernel->failure, run_create, kernel);
  if (kernel->failure == NULL) return kernel;
  if (returned) guarded_without_gil(NULL, run_destroy, kernel);
  raise_failure(&kernel->failure);
  free(kernel);
  return NULL;
}

/* ---- Calls ---- */

/* This is the METH_FASTCALL builtin `freeze(array, array.nbytes)`. It returns a frozen array of the
 * same values, which any kernel can be given without a copy. */
PyObject* flowexec_freeze(PyObject* self, PyObject* const* arguments, ssize_t count) {
  (void)self, (void)count;
  PyObject* array = arguments[0];
  if (!needs_copy(array)) {
    python.Py_IncRef(array);
    return array;
  }
  Buffer* copy = copy_array(array, (size_t)python.PyLong_AsLongLong(arguments[1]));
  if (copy == NULL) return NULL;
  const ArrayFields* fields = fields_of(array);
  PyObject* frozen = frozen_array(copy, copy->data, fields->dtype, fields->dims, fields->rank);
  release(copy, HOST);
  return frozen;
}

static void discard_call(Call* call) {
  int count = call->node->inputs.num_slots + call->node->outputs.num_slots;
  for (int index = 0; index < count; ++index) delete_output(call->tensors[index]);
  free(call->tensors);
  recycle_call(call);
  free_orphans();
}

static Call* new_call(int64_t step_id, size_t tensors) {
  Call* call = open_call();
  if (call == NULL) {
    python.PyErr_Format(python.errors[TF_RESOURCE_EXHAUSTED], "too many calls have not ended");
    return NULL;
  }
  call->step_id = step_id;
  call->tensors = or_abort(calloc(tensors + 1, sizeof *call->tensors));
  return call;
}

static Call* begin_call(Kernel* kernel, int64_t step_id, PyObject* inputs) {
  const FX_Node* node = kernel->node;
  Call* call = new_call(step_id, (size_t)node->inputs.num_slots + (size_t)node->outputs.num_slots);
  if (call == NULL) return NULL;
  call->node = node;
  call->input_use = &kernel->input_use;
  for (int index = 0; index < node->inputs.num_slots; ++index) {
    PyObject* array = python.PyList_GetItem(inputs, index);
    call->tensors[index] = array ? tensor_of(array, node->inputs.slots[index].dtype, HOST) : NULL;
    if (call->tensors[index] == NULL) {
      discard_call(call);
      return NULL;
    }
  }
  return call;
}

static PyObject* checked_output(const Call* call, int index) {
  const FX_Slot* slot = &call->node->outputs.slots[index];
  const TF_Tensor* tensor = call->tensors[call->node->inputs.num_slots + index];
  if (tensor && tensor->dtype == slot->dtype) return array_of(tensor, slot->numpy_dtype);
  return python.PyErr_Format(python.errors[TF_INTERNAL],
                             "the kernel's output %d ('%s') is wrong: it must be %s, but is %s",
                             index, slot->argument, FX_DataTypeName(slot->dtype),
                             tensor ? FX_DataTypeName(tensor->dtype) : "unset");
}

/* Recycles a call that has ended, and returns its outputs as a list or raises its failure. */
PyObject* flowexec_finish(Call* call) {
  int count = call->node->outputs.num_slots;
  PyObject* outputs = raise_failure(&call->failure) ? NULL : python.PyList_New(count);
  for (int index = 0; outputs && index < count; ++index) {
    PyObject* array = checked_output(call, index);
    if (array == NULL || python.PyList_SetItem(outputs, index, array) != 0) {
      python.Py_DecRef(outputs);
      outputs = NULL;
    }
  }
  discard_call(call);
  return outputs;
}

typedef struct {
  const Kernel* kernel;
  void* ticket;
  bool shares_inputs;
} ComputeJob;

static ComputeJob job_for(const Kernel* kernel, uint64_t ticket) {
  return (ComputeJob){kernel, (void*)(uintptr_t)ticket, kernel->input_use == INPUTS_SHARED};
}

static void run_compute(void* pointer) {
  const ComputeJob* job = pointer;
  const Registration* functions = job->kernel->functions;
  Call* call = call_of(job->ticket); /* This thread now works for the call. */
  for (int index = 0; !job->shares_inputs && index < call->node->inputs.num_slots; ++index) {
    use_copy(call, call->tensors[index], copy_elements(call->tensors[index]));
  }
  if (call->failure) {
    if (functions->start) TF_RunAsyncOpKernelDoneCallback(job->ticket);
  } else if (functions->start) {
    functions->start(job->kernel->state, job->ticket, job->ticket);
  } else if (functions->compute) {
    functions->compute(job->kernel->state, job->ticket);
    freeze_outputs(call);
  } else {
    misuse(TF_INTERNAL, "the kernel was registered with a NULL compute function");
  }
}

/* This is the METH_FASTCALL builtin `compute(step_id, inputs)`, whose `self` is the kernel's
 * address. Calling it through ctypes would double a small call's cost. */
PyObject* flowexec_compute(PyObject* self, PyObject* const* arguments, ssize_t count) {
  (void)count;
  Kernel* kernel = (void*)(intptr_t)python.PyLong_AsLongLong(self);
  Call* call = begin_call(kernel, python.PyLong_AsLongLong(arguments[0]), arguments[1]);
  if (call == NULL) return NULL;
  ComputeJob job = job_for(kernel, call->ticket);
  guarded_without_gil(&call->failure, run_compute, &job);
  return flowexec_finish(call);
}

/* Starts an async call, and returns it if it has ended already. Otherwise this returns NULL, and
 * `token` comes through `pipe` when the call ends. */
Call* flowexec_start(Kernel* kernel, int64_t step_id, PyObject* inputs, int64_t token, int pipe) {
  Call* call = begin_call(kernel, step_id, inputs);
  if (call == NULL) return NULL;
  call->events = 2;
  call->pipe = pipe;
  call->token = token;
  ComputeJob job = job_for(kernel, call->ticket);
  bool threw = !guarded_without_gil(&call->failure, run_compute, &job);
  if (threw && end_call(call, (uintptr_t)job.ticket)) return call;
  return atomic_fetch_sub(&call->events, 1) == 1 ? call : NULL;
}
