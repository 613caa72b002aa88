/* This file runs a chain of sync kernels as one call, so that the GIL is released once and no
 * intermediate result becomes an array. Each kernel in the chain is a *link*.
 *
 * plugins/hosting.py writes a *script* for inputs of given shapes. Its 64-bit words are:
 *
 * - the numbers of inputs, slots, links and outputs;
 * - each input's dtype;
 * - for each link: its kernel, its inputs' slots, the rank and sizes of each output, the number of
 *   slots to empty afterwards, and those slots;
 * - each output's slot and NumPy dtype.
 *
 * The chain's inputs fill the first slots, and the links' outputs fill the rest in turn. */

typedef const int64_t* Words;

static bool has_dtype_and_shape(const TF_Tensor* tensor, TF_DataType dtype, Words shape) {
  return tensor && tensor->dtype == dtype && tensor->rank == shape[0] &&
         memcmp(tensor->dims, shape + 1, (size_t)tensor->rank * sizeof *shape) == 0;
}

/* Runs one link, and returns the words after it. If the kernel fails or an output has an unexpected
 * dtype or shape, this returns NULL and leaves `call` as the kernel left it. The call uses the
 * slots' own handles for its inputs, unless the kernel is to get copies. */
static Words run_link(Call* call, Words words, TF_Tensor** slots, int64_t* filled) {
  Kernel* kernel = (void*)(intptr_t)*words++;
  const FX_Node* node = call->node = kernel->node;
  size_t inputs = (size_t)node->inputs.num_slots, count = (size_t)node->outputs.num_slots;
  TF_Tensor **tensors = call->tensors, **outputs = tensors + inputs;
  ComputeJob job = job_for(kernel, renew_ticket(call));
  call->input_use = &kernel->input_use;
  for (size_t index = 0; index < inputs; ++index, ++words) {
    tensors[index] = job.shares_inputs ? slots[*words] : share(slots[*words], HOST);
  }
  memset(outputs, 0, count * sizeof *outputs);
  guarded(&call->failure, run_compute, &job);
  set_ticket(call, 0);
  for (size_t index = 0; !job.shares_inputs && index < inputs; ++index) {
    TF_DeleteTensor(tensors[index]);
  }
  memset(tensors, 0, inputs * sizeof *tensors);
  for (size_t index = 0; index < count; ++index, words += 1 + *words) {
    TF_Tensor* output = outputs[index];
    if (call->failure) return NULL;
    if (!has_dtype_and_shape(output, node->outputs.slots[index].dtype, words)) return NULL;
    /* The output may be a slice, and the next link relies on aligned inputs. */
    if (!is_aligned(output->data)) use_copy(call, output, copy_elements(output));
  }
  if (call->failure) return NULL;
  for (size_t index = 0; index < count; ++index) slots[(*filled)++] = outputs[index];
  for (int64_t left = *words++; left > 0; --left, ++words) {
    TF_DeleteTensor(slots[*words]);
    slots[*words] = NULL;
  }
  return words;
}

static PyObject* script_outputs(Words words, int64_t count, TF_Tensor** slots) {
  PyObject* outputs = python.PyList_New(count);
  for (int64_t index = 0; outputs && index < count; ++index, words += 2) {
    PyObject* array = array_of(slots[words[0]], (PyObject*)(intptr_t)words[1]);
    if (array == NULL || python.PyList_SetItem(outputs, index, array) != 0) {
      python.Py_DecRef(outputs);
      outputs = NULL;
    }
  }
  return outputs;
}

/* Runs a script, and counts in `*reached` the links that did as expected. If all did, this
 * returns the chain's outputs. Otherwise it raises the failure of the next link or returns that
 * link's outputs. It returns an empty list if it stopped because the list `failures` is no
 * longer empty. */
PyObject* flowexec_run_script(Words words, int64_t step_id, PyObject* inputs, PyObject* failures,
                              int64_t widest, volatile int64_t* reached) {
  const int64_t input_count = *words++, slot_count = *words++, links = *words++, outputs = *words++;
  const volatile ssize_t* has_stopped = (const void*)((char*)failures + python.object_header_size);
  TF_Tensor** slots = or_abort(calloc((size_t)slot_count + 1, sizeof *slots));
  PyObject* result = NULL;
  int64_t filled = 0;
  while (filled < input_count &&
         (slots[filled] = tensor_of(python.PyList_GetItem(inputs, filled), *words++, HOST))) {
    ++filled;
  }
  Call* call = filled == input_count ? new_call(step_id, (size_t)widest) : NULL;
  if (call) {
    void* thread = python.PyEval_SaveThread();
    while (*reached < links && !*has_stopped && (words = run_link(call, words, slots, &filled))) {
      *reached += 1;
    }
    python.PyEval_RestoreThread(thread);
    if (words == NULL) {
      result = flowexec_finish(call);
    } else {
      free(call->tensors);
      recycle_call(call);
      result = script_outputs(words, *reached == links ? outputs : 0, slots);
    }
  }
  for (int64_t slot = 0; slot < filled; ++slot) TF_DeleteTensor(slots[slot]);
  free(slots);
  free_orphans();
  return result;
}
