/* This file makes sure that an output never changes after a call has handed it to the host.
 *
 * A kernel may still write to a tensor after it has set it as an output, so an output is read when
 * its call ends. It is copied then if the kernel has kept a way to write to it.
 *
 * That is too late if concurrent calls update one kept tensor under a lock: the next call may take
 * the lock before this one has ended. So an output whose buffer is older than its call is listed on
 * that buffer as *pending*. As soon as another call asks for those bytes, the output gets a copy of
 * them, its *snapshot*. */

static bool overlap(const TF_Tensor* a, const TF_Tensor* b) {
  return a->data < b->data + b->size && b->data < a->data + a->size;
}

/* Returns a copy of a tensor's elements, or NULL if memory runs out. */
static Buffer* copy_elements(const TF_Tensor* tensor) {
  Buffer* copy = allocate_elements(tensor->dtype, bytes_in(tensor), HOST);
  if (copy == NULL) return NULL;
  if (!copy->has_strings) memcpy(copy->data, tensor->data, copy->size);
  for (int64_t index = 0; copy->has_strings && index < tensor->count; ++index) {
    if (FX_Strings()->assign(copy->data, index, FX_Strings()->view(tensor->data, index))) continue;
    release(copy, HOST);
    return NULL;
  }
  return copy;
}

/* Returns whether this thread may still be writing `output`, which must then not be copied yet.
 *
 * A helper may serve several calls, and the context that it used last need not be the one that it
 * works for. It may be filling in an output that it set itself, or that was set before the work was
 * handed to it. */
static bool may_be_filling(const TF_Tensor* output) {
  if (!is_helper()) return false;
  return !output->is_set_by_helper || pthread_equal(output->helper, pthread_self());
}

/* Copies other calls' pending outputs that overlap `tensor`, since this thread is about to use its
 * bytes and may write to them. */
static void snapshot_pending_outputs(const TF_Tensor* tensor) {
  Buffer* buffer = tensor->buffer;
  const uint64_t ticket = latest_ticket;
  if (find_call(ticket) == NULL) return;
  pthread_mutex_lock(&buffer->lock);
  bool is_own_output = false;
  for (TF_Tensor* output = buffer->pending; output; output = output->next_pending) {
    if (output->ticket != ticket || !overlap(output, tensor)) continue;
    is_own_output = true;
    if (output->snapshot) release(output->snapshot, HOST);
    output->snapshot = NULL;
  }
  for (TF_Tensor* output = buffer->pending; output; output = output->next_pending) {
    if (is_own_output || output->snapshot || may_be_filling(output)) continue;
    if (overlap(output, tensor)) output->snapshot = copy_elements(output);
  }
  pthread_mutex_unlock(&buffer->lock);
}

void* TF_TensorData(const TF_Tensor* tensor) {
  tensor = non_null(tensor, __func__);
  if (tensor->buffer->pending) snapshot_pending_outputs(tensor);
  return tensor->data;
}

/* Returns the host's handle on an output of the call that has `ticket`. */
static TF_Tensor* new_output(const TF_Tensor* tensor, uint64_t ticket) {
  TF_Tensor* output = share(tensor, HOST);
  Buffer* buffer = output->buffer;
  if (buffer->maker == ticket) return output;
  if (buffer->pending) snapshot_pending_outputs(tensor);
  output->ticket = ticket;
  output->snapshot = NULL;
  output->is_set_by_helper = is_helper();
  output->helper = pthread_self();
  pthread_mutex_lock(&buffer->lock);
  output->next_pending = buffer->pending;
  buffer->pending = output;
  pthread_mutex_unlock(&buffer->lock);
  return output;
}

/* Takes an output off its buffer's list, and returns its snapshot if it has one. With
 * `is_wanted`, an output that the kernel has kept is copied first, while the lock still holds
 * other calls back. */
static Buffer* stop_pending(TF_Tensor* output, bool is_wanted) {
  Buffer* buffer = output->buffer;
  pthread_mutex_lock(&buffer->lock);
  if (is_wanted && output->snapshot == NULL && is_kept(buffer)) {
    output->snapshot = copy_elements(output);
  }
  TF_Tensor* previous = buffer->pending;
  if (previous == output) {
    buffer->pending = output->next_pending;
  } else {
    while (previous->next_pending != output) previous = previous->next_pending;
    previous->next_pending = output->next_pending;
  }
  pthread_mutex_unlock(&buffer->lock);
  output->ticket = 0;
  return output->snapshot;
}

/* Deletes a handle that may be a pending output. */
static void delete_output(TF_Tensor* output) {
  Buffer* snapshot = output && output->ticket ? stop_pending(output, false) : NULL;
  if (snapshot) release(snapshot, HOST);
  TF_DeleteTensor(output);
}

/* Points one of the host's handles at `copy`, or fails the call if `copy` is NULL. */
static void use_copy(Call* call, TF_Tensor* tensor, Buffer* copy) {
  if (copy == NULL) {
    note_failure(&call->failure, TF_RESOURCE_EXHAUSTED, "no memory for a copy of a tensor");
    return;
  }
  release(tensor->buffer, HOST);
  tensor->buffer = copy;
  tensor->data = copy->data;
  tensor->size = copy->size;
}

/* Records whether the kernel kept an input, which decides if later calls may share theirs. */
static void note_input_use(Call* call) {
  for (int index = 0; index < call->node->inputs.num_slots; ++index) {
    if (is_kept(call->tensors[index]->buffer)) *call->input_use = INPUTS_KEPT;
  }
  InputUse untried = INPUTS_UNTRIED;
  if (*call->input_use == untried && !call->failure) {
    atomic_compare_exchange_strong(call->input_use, &untried, INPUTS_SHARED);
  }
}

/* Replaces each output that the kernel could still change with a copy. This runs on the kernel's
 * thread when it has finished, before it can go on to change anything. */
static void freeze_outputs(Call* call) {
  note_input_use(call);
  TF_Tensor** outputs = call->tensors + call->node->inputs.num_slots;
  for (int index = 0; index < call->node->outputs.num_slots && !call->failure; ++index) {
    TF_Tensor* output = outputs[index];
    if (output == NULL) continue;
    Buffer* snapshot = output->ticket ? stop_pending(output, true) : NULL;
    if (snapshot) {
      use_copy(call, output, snapshot);
    } else if (is_kept(output->buffer)) {
      use_copy(call, output, copy_elements(output));
    }
  }
}
