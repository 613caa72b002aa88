/* Tensors as NumPy arrays and back, without a copy. All of this needs the GIL.
 *
 * The host hands over the functions of Python and NumPy that are used, so a library needs no
 * Python headers to build, and loads into any version. */

typedef struct PyObject PyObject;

/* plugins/bridge.py fills this in, in this order. */
typedef struct {
  void* (*PyEval_SaveThread)(void);
  void (*PyEval_RestoreThread)(void*);
  void (*Py_IncRef)(PyObject*);
  void (*Py_DecRef)(PyObject*);
  PyObject* (*PyList_New)(ssize_t);
  PyObject* (*PyList_GetItem)(PyObject*, ssize_t);
  int (*PyList_SetItem)(PyObject*, ssize_t, PyObject*);
  long long (*PyLong_AsLongLong)(PyObject*);
  PyObject* (*PyCapsule_New)(void*, const char*, void (*)(PyObject*));
  void* (*PyCapsule_GetPointer)(PyObject*, const char*);
  PyObject* (*PyErr_Format)(PyObject*, const char*, ...);
  PyObject* PyArray_Type;
  PyObject* (*PyArray_NewCopy)(PyObject*, int order);
  PyObject* (*PyArray_NewFromDescr)(PyObject* type, PyObject* dtype, int rank, const int64_t* dims,
                                    const int64_t* strides, void* data, int flags, PyObject*);
  int (*PyArray_SetBaseObject)(PyObject*, PyObject*);
  size_t object_header_size;
  PyObject* errors[TF_UNAUTHENTICATED + 1]; /* the subclass of OpError for each code */
} Python;

static Python python;

/* What follows the header of an ndarray. */
typedef struct {
  void* data;
  int rank;
  const int64_t *dims, *strides;
  PyObject *base, *dtype;
  int flags;
} ArrayFields;

enum { C_ORDER = 0, CONTIGUOUS_AND_ALIGNED = 0x0101, READ_ONLY = 0 };

static const ArrayFields* fields_of(PyObject* array) {
  return (const void*)((const char*)array + python.object_header_size);
}

/* Raises the failure, if there is one, and says so. */
static bool raised(FirstFailure* first) {
  TF_Status* failure = atomic_exchange(first, NULL);
  if (failure == NULL) return false;
  python.PyErr_Format(python.errors[failure->code], "%s", failure->message);
  TF_DeleteStatus(failure);
  return true;
}

static void free_orphans(void) {
  for (Buffer *buffer = atomic_exchange(&orphans, NULL), *next; buffer; buffer = next) {
    next = buffer->next_orphan;
    python.Py_DecRef(buffer->array);
    free(buffer);
  }
}

/* NULL, with an exception set, if an array that is not dense could not be copied. */
static TF_Tensor* tensor_of(PyObject* array, TF_DataType dtype) {
  if ((fields_of(array)->flags & CONTIGUOUS_AND_ALIGNED) == CONTIGUOUS_AND_ALIGNED) {
    python.Py_IncRef(array);
  } else if ((array = python.PyArray_NewCopy(array, C_ORDER)) == NULL) {
    return NULL;
  }
  const ArrayFields* fields = fields_of(array);
  Buffer* buffer = new_buffer((Buffer){.data = fields->data, .array = array});
  TF_Tensor* tensor = new_handle(buffer, dtype, fields->dims, fields->rank);
  buffer->size = bytes_in(tensor);
  return tensor;
}

static void release_capsule(PyObject* capsule) {
  release(python.PyCapsule_GetPointer(capsule, NULL));
  free_orphans();
}

/* A new reference to something that keeps the buffer's bytes alive. */
static PyObject* owner_of(Buffer* buffer) {
  if (buffer->array) {
    python.Py_IncRef(buffer->array);
    return buffer->array;
  }
  PyObject* capsule = python.PyCapsule_New(buffer, NULL, release_capsule);
  if (capsule) retain(buffer);
  return capsule;
}

/* Read-only, since the kernel may have kept the buffer. NULL with an exception set on failure. */
static PyObject* array_of(const TF_Tensor* tensor, PyObject* dtype) {
  python.Py_IncRef(dtype);
  PyObject* array = python.PyArray_NewFromDescr(python.PyArray_Type, dtype, tensor->rank,
                                                tensor->dims, NULL, tensor->buffer->data,
                                                READ_ONLY, NULL);
  PyObject* owner = array ? owner_of(tensor->buffer) : NULL;
  if (owner && python.PyArray_SetBaseObject(array, owner) == 0) return array;
  python.Py_DecRef(array);
  return NULL;
}

TF_Tensor* FX_InputValue(Inference* c, int index) {
  PyObject* array = c->input_array(index);
  return array ? tensor_of(array, c->node->inputs.slots[index].dtype) : NULL;
}
