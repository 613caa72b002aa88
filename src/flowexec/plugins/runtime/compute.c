/* This file has the functions that a kernel calls on its context. None of them needs the GIL. */

static Call* live_call(TF_OpKernelContext* ctx, TF_Status* status) {
  Call* call = call_of(ctx);
  if (call == NULL) refuse(status, TF_FAILED_PRECONDITION, "this context's call has ended");
  return call;
}

static bool has_slot(const FX_Side* side, const char* what, int index, TF_Status* status) {
  if (index >= 0 && index < side->num_slots) return succeed(status);
  return refuse(status, TF_OUT_OF_RANGE, "there is no %s %d: the node has %d", what, index,
                side->num_slots);
}

static TF_DataType dtype_at(const FX_Side* side, const char* what, int index,
                            const char* function) {
  TF_Status status = {0};
  bool exists = has_slot(side, what, index, &status);
  report(&status, function);
  return exists ? side->slots[index].dtype : TF_FLOAT;
}

/* Returns a context's node. Once the call has ended, that is a node with no inputs or outputs. */
static const FX_Node* node_of(TF_OpKernelContext* ctx) {
  static const FX_Node nothing = {.name = "", .op = ""};
  Call* call = call_of(ctx);
  return call ? call->node : &nothing;
}

int TF_NumInputs(TF_OpKernelContext* ctx) { return node_of(ctx)->inputs.num_slots; }

int TF_NumOutputs(TF_OpKernelContext* ctx) { return node_of(ctx)->outputs.num_slots; }

TF_StringView TF_GetOpKernelName(TF_OpKernelContext* ctx) { return view_of(node_of(ctx)->name); }

TF_DataType TF_InputDatatype(TF_OpKernelContext* ctx, int index) {
  return call_of(ctx) ? dtype_at(&node_of(ctx)->inputs, "input", index, __func__) : 0;
}

TF_DataType TF_ExpectedOutputDataType(TF_OpKernelContext* ctx, int index) {
  return call_of(ctx) ? dtype_at(&node_of(ctx)->outputs, "output", index, __func__) : 0;
}

int64_t TF_StepId(TF_OpKernelContext* ctx) {
  Call* call = call_of(ctx);
  return call ? call->step_id : 0;
}

int64_t TF_GetStepId(TF_OpKernelContext* ctx) { return TF_StepId(ctx); }

const FX_Argument* FX_FindArgument(const FX_Side* side, const char* name, TF_Status* status) {
  for (int index = 0; name && index < side->num_arguments; ++index) {
    const FX_Argument* argument = &side->arguments[index];
    if (strcmp(argument->name, name) == 0 && succeed(status)) return argument;
  }
  refuse(status, TF_INVALID_ARGUMENT, "the op has no argument '%s'", name ? name : "");
  return NULL;
}

void TF_InputRange(TF_OpKernelContext* ctx, const char* name, TF_InputRange_Args* range) {
  Call* call = live_call(ctx, range->status);
  const FX_Argument* found =
      call ? FX_FindArgument(&call->node->inputs, name, range->status) : NULL;
  range->start = found ? found->start : -1;
  range->stop = found ? found->stop : -1;
}

void TF_GetInput(TF_OpKernelContext* ctx, int index, TF_Tensor** tensor, TF_Status* status) {
  Call* call = live_call(ctx, status);
  if (call && has_slot(&call->node->inputs, "input", index, status)) {
    *tensor = FX_ShareTensor(call->tensors[index]);
  }
}

static TF_Tensor** output_slot(TF_OpKernelContext* ctx, int index, TF_Status* status) {
  Call* call = live_call(ctx, status);
  if (call == NULL || !has_slot(&call->node->outputs, "output", index, status)) return NULL;
  return &call->tensors[call->node->inputs.num_slots + index];
}

static bool is_same_view(const TF_Tensor* a, const TF_Tensor* b) {
  return a->buffer == b->buffer && a->data == b->data && a->dtype == b->dtype &&
         a->rank == b->rank && memcmp(a->dims, b->dims, (size_t)a->rank * sizeof *a->dims) == 0;
}

void TF_SetOutput(TF_OpKernelContext* ctx, int index, const TF_Tensor* tensor, TF_Status* status) {
  TF_Tensor** slot = output_slot(ctx, index, status);
  if (slot && tensor == NULL) {
    refuse(status, TF_INVALID_ARGUMENT, "TF_SetOutput was given a NULL tensor");
  /* Setting the same view again must not discard the output's snapshot. */
  } else if (slot && !(*slot && is_same_view(*slot, tensor))) {
    delete_output(*slot);
    *slot = new_output(tensor, (uintptr_t)ctx);
  }
}

TF_Tensor* TF_AllocateOutput(TF_OpKernelContext* ctx, int index, TF_DataType dtype,
                             const int64_t* dims, int rank, size_t len, TF_Status* status) {
  if (output_slot(ctx, index, status) == NULL || !check_c_dtype(dtype, status)) return NULL;
  /* A wrong dtype fails the step later. Until then, the kernel may write elements of either dtype,
   * so there must be room for both. */
  TF_DataType expected = TF_ExpectedOutputDataType(ctx, index);
  int64_t count = dtype == expected ? 0 : count_elements(expected, dims, rank, NULL);
  size_t as_expected = count > 0 ? (size_t)count * TF_DataTypeSize(expected) : 0;
  TF_Tensor* tensor =
      allocate_tensor(dtype, dims, rank, len > as_expected ? len : as_expected, status);
  if (tensor == NULL) return NULL;
  tensor->size = bytes_in(tensor); /* TensorFlow ignores `len`, so the extra bytes stay hidden. */
  TF_SetOutput(ctx, index, tensor, status);
  return tensor;
}

TF_Tensor* TF_ForwardInputOrAllocateOutput(TF_OpKernelContext* ctx, const int* candidates,
                                           int num_candidates, int index, const int64_t* dims,
                                           int rank, int* forwarded, TF_Status* status) {
  (void)candidates, (void)num_candidates;
  if (forwarded) *forwarded = -1;
  if (output_slot(ctx, index, status) == NULL) return NULL;
  return TF_AllocateOutput(ctx, index, TF_ExpectedOutputDataType(ctx, index), dims, rank, 0,
                           status);
}

TF_Tensor* TF_AllocateTemp(TF_OpKernelContext* ctx, TF_DataType dtype, const int64_t* dims,
                           int rank, TF_AllocatorAttributes* attributes, TF_Status* status) {
  (void)attributes;
  if (live_call(ctx, status) == NULL || !check_c_dtype(dtype, status)) return NULL;
  return FX_AllocateTensor(dtype, dims, rank, status);
}

void TF_OpKernelContext_Failure(TF_OpKernelContext* ctx, TF_Status* status) {
  Call* call = call_of(ctx);
  if (call) note_failure(&call->failure, TF_GetCode(status), TF_Message(status));
}

void TF_RunAsyncOpKernelDoneCallback(TF_AsyncOpKernelDoneCallback* done) {
  Call* call = call_of(done);
  if (call == NULL || call->token == 0 || !end_call(call, (uintptr_t)done)) {
    fputs("flowexec: a C or C++ kernel called done twice, or after it threw; ignored\n", stderr);
    return;
  }
  freeze_outputs(call);
  if (atomic_fetch_sub(&call->events, 1) == 1) notify_host(call, TF_OK, NULL);
}
