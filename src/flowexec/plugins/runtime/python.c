/* This file converts buffers to NumPy arrays and back. Every function needs the GIL, and one that
 * allocates returns NULL with an exception set if it fails.
 *
 * An array is *frozen* if its bytes belong to this runtime or to that of another library. NumPy
 * refuses to make it writable, and no kernel had a handle on it when it was made. A kernel may keep
 * an input for later steps, so the bytes of any array that is not frozen are copied for it.
 *
 * The host passes in the functions of Python and NumPy that are used, so a library needs no Python
 * headers to build, and loads into any version. */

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
  int (*PyCapsule_IsValid)(PyObject*, const char*);
  PyObject* (*PyErr_Format)(PyObject*, const char*, ...);
  int (*PyType_IsSubtype)(PyObject*, PyObject*);
  PyObject* PyBytes_Type;
  int (*PyBytes_AsStringAndSize)(PyObject*, char**, ssize_t*);
  PyObject* (*PyBytes_FromStringAndSize)(const char*, ssize_t);
  PyObject* PyUnicode_Type;
  const char* (*PyUnicode_AsUTF8AndSize)(PyObject*, ssize_t*);
  PyObject* PyArray_Type;
  int (*PyArray_CopyInto)(PyObject* target, PyObject* source);
  PyObject* (*PyArray_NewFromDescr)(PyObject* type, PyObject* dtype, int rank, const int64_t* dims,
                                    const int64_t* strides, void* data, int flags, PyObject*);
  int (*PyArray_SetBaseObject)(PyObject*, PyObject*);
  size_t object_header_size;
  PyObject* errors[TF_UNAUTHENTICATED + 1]; /* the subclass of OpError for each code */
} Python;

static Python python;

/* These fields follow the object header of an ndarray. */
typedef struct {
  void* data;
  int rank;
  const int64_t *dims, *strides;
  PyObject *base, *dtype;
  int flags;
} ArrayFields;

enum { READ_ONLY = 0, CONTIGUOUS = 0x0001, WRITABLE = 0x0400 };

/* From this size on, NumPy makes the copy, as it lets other threads run meanwhile. */
enum { LARGE_BYTES = 1 << 16 };

/* The base of a frozen array is a capsule with this name. */
static const char FROZEN[] = "flowexec frozen buffer";

static const ArrayFields* fields_of(PyObject* array) {
  return (const void*)((const char*)array + python.object_header_size);
}

/* Raises and clears the failure if there is one, and returns whether there was. */
static bool raise_failure(FirstFailure* first) {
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

static PyObject* type_of(PyObject* object) {
  PyObject* const* header_end = (const void*)fields_of(object);
  return header_end[-1];
}

/* Returns false only for an array that is frozen, contiguous and aligned. */
static bool needs_copy(PyObject* array) {
  const ArrayFields* fields = fields_of(array);
  if (!(fields->flags & CONTIGUOUS) || !is_aligned(fields->data)) return true;
  PyObject* base = fields->base;
  while (base && type_of(base) == python.PyArray_Type) base = fields_of(base)->base;
  return !python.PyCapsule_IsValid(base, FROZEN);
}

/* Returns a dense array over `data`, which it does not keep alive. */
static PyObject* array_over(void* data, PyObject* dtype, const int64_t* dims, int rank, int flags) {
  python.Py_IncRef(dtype);
  return python.PyArray_NewFromDescr(python.PyArray_Type, dtype, rank, dims, NULL, data, flags,
                                     NULL);
}

/* Returns a copy of the `size` bytes of an array's elements, in row-major order. */
static Buffer* copy_array(PyObject* array, size_t size) {
  const ArrayFields* fields = fields_of(array);
  Buffer* buffer = allocate_buffer(size, HOST);
  if (buffer == NULL) {
    python.PyErr_Format(python.errors[TF_RESOURCE_EXHAUSTED],
                        "no memory for a copy of an input of %zu bytes", size);
    return NULL;
  }
  if (fields->flags & CONTIGUOUS && size < LARGE_BYTES) {
    memcpy(buffer->data, fields->data, size);
    return buffer;
  }
  PyObject* target = array_over(buffer->data, fields->dtype, fields->dims, fields->rank, WRITABLE);
  bool is_copied = target && python.PyArray_CopyInto(target, array) == 0;
  python.Py_DecRef(target);
  if (!is_copied) release(buffer, HOST);
  return is_copied ? buffer : NULL;
}

static void release_capsule(PyObject* capsule) {
  release(python.PyCapsule_GetPointer(capsule, FROZEN), HOST);
  free_orphans();
}

/* Returns a new reference to an object that keeps the buffer's bytes alive. */
static PyObject* owner_of(Buffer* buffer) {
  if (buffer->array) {
    python.Py_IncRef(buffer->array);
    return buffer->array;
  }
  PyObject* capsule = python.PyCapsule_New(buffer, FROZEN, release_capsule);
  if (capsule) retain(buffer, HOST);
  return capsule;
}

/* Returns a frozen array over `data`, which lies within `buffer`. */
static PyObject* frozen_array(Buffer* buffer, void* data, PyObject* dtype, const int64_t* dims,
                              int rank) {
  PyObject* array = array_over(data, dtype, dims, rank, READ_ONLY);
  PyObject* owner = array ? owner_of(buffer) : NULL;
  if (owner && python.PyArray_SetBaseObject(array, owner) == 0) return array;
  python.Py_DecRef(array);
  return NULL;
}
