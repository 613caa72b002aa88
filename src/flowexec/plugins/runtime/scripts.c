/* A chain of sync kernels as one call: the GIL is released once, and no link's result becomes an
 * array. plugins/scripts.py writes a script, as words, for inputs of given shapes:
 *
 *   the numbers of inputs, slots, links and outputs; each input's dtype; for each link, its kernel,
 *   its inputs' slots, the rank and sizes of each output, and a count of slots to empty and those;
 *   then each output's slot and NumPy dtype. Inputs and then links' outputs fill the slots in turn. */

typedef const int64_t* Words;

static bool has_form(const TF_Tensor* tensor, TF_DataType dtype, Words shape) {
  return tensor && tensor->dtype == dtype && tensor->rank == shape[0] &&
         memcmp(tensor->dims, shape + 1, (size_t)tensor->rank * sizeof *shape) == 0;
}

/* Gives the words after the link, or NULL if it has not done as expected: `call` is then left as
 * the kernel left it. The call only borrows its inputs' handles, unless it is to get copies. */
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
    if (call->failure || !has_form(output, node->outputs.slots[index].dtype, words)) return NULL;
    /* It may be a slice, and the next link counts on aligned inputs. */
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

/* Gives the chain's outputs if `*reached` is the number of links. If not, it raises the failure of
 * that link or gives its outputs, or else gives nothing, as the list `failures` has grown. */
PyObject* flowexec_run_script(Words words, int64_t step_id, PyObject* inputs, PyObject* failures,
                              int64_t widest, volatile int64_t* reached) {
  const int64_t input_count = *words++, slot_count = *words++, links = *words++, outputs = *words++;
  const volatile ssize_t* has_stopped = (const void*)((char*)failures + python.object_header_size);
  TF_Tensor** slots = must_have(calloc((size_t)slot_count + 1, sizeof *slots));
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
