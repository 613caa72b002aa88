/* This file converts arrays to tensors and back. Every function needs the GIL, and returns NULL
 * with an exception set if it fails.
 *
 * Numbers are shared where python.c allows it. Strings are C++ objects, which only FX_Strings can
 * handle, and are always copied: `bytes` and `str` go in, as UTF-8, and `bytes` come out. */

static PyObject* element_at(const ArrayFields* array, int64_t index) {
  const char* address = array->data;
  for (int axis = array->rank - 1; axis >= 0; index /= array->dims[axis--]) {
    address += index % array->dims[axis] * array->strides[axis];
  }
  PyObject* element;
  memcpy(&element, address, sizeof element); /* A field of a record need not be aligned. */
  return element;
}

static bool has_type(PyObject* object, PyObject* type) {
  return object && python.PyType_IsSubtype(type_of(object), type);
}

/* Returns the bytes of a `bytes`, or the UTF-8 of a `str`. The object owns them. */
static const char* bytes_of(PyObject* object, ssize_t* size) {
  char* bytes = NULL;
  if (has_type(object, python.PyBytes_Type)) {
    python.PyBytes_AsStringAndSize(object, &bytes, size);
    return bytes;
  }
  PyObject* error = python.errors[TF_INVALID_ARGUMENT];
  if (!has_type(object, python.PyUnicode_Type)) {
    python.PyErr_Format(error, "expected str or bytes, but got %S", object ? type_of(object) : NULL);
    return NULL;
  }
  const char* text = python.PyUnicode_AsUTF8AndSize(object, size);
  if (text == NULL) python.PyErr_Format(error, "a string is not valid Unicode: %.80A", object);
  return text;
}

/* Copies the elements of an array of objects into a buffer of C++ strings. */
static Buffer* strings_in(PyObject* array, int64_t count) {
  Buffer* buffer = allocate_elements(TF_STRING, (size_t)count * element_size(TF_STRING), HOST);
  bool has_room = buffer != NULL;
  for (int64_t index = 0; has_room && index < count; ++index) {
    ssize_t size;
    const char* bytes = bytes_of(element_at(fields_of(array), index), &size);
    if (bytes == NULL) {
      release(buffer, HOST);
      return NULL;
    }
    has_room = FX_Strings()->assign(buffer->data, index, (TF_StringView){bytes, (size_t)size});
  }
  if (has_room) return buffer;
  if (buffer) release(buffer, HOST);
  python.PyErr_Format(python.errors[TF_RESOURCE_EXHAUSTED], "no memory for an input's strings");
  return NULL;
}

static PyObject* array_of_strings(const TF_Tensor* tensor, PyObject* dtype) {
  /* Given no data, NumPy allocates it, and fills an array of objects with NULL. */
  PyObject* array = array_over(NULL, dtype, tensor->dims, tensor->rank, 0);
  if (array == NULL) return NULL;
  ArrayFields* fields = (ArrayFields*)fields_of(array);
  PyObject** elements = fields->data;
  for (int64_t index = 0; index < tensor->count; ++index) {
    TF_StringView text = FX_Strings()->view(tensor->data, index);
    if ((elements[index] = python.PyBytes_FromStringAndSize(text.data, (ssize_t)text.len))) continue;
    python.Py_DecRef(array);
    return NULL;
  }
  fields->flags &= ~WRITABLE;
  return array;
}

/* Returns a tensor that shares the bytes of a frozen array, or has a copy of any other. */
static TF_Tensor* tensor_of(PyObject* array, TF_DataType dtype, Reference reference) {
  const ArrayFields* fields = fields_of(array);
  int64_t count = 1;
  for (int axis = 0; axis < fields->rank; ++axis) count *= fields->dims[axis];
  const size_t size = (size_t)count * TF_DataTypeSize(dtype);
  Buffer* buffer;
  if (dtype == TF_STRING) {
    buffer = strings_in(array, count);
  } else if (needs_copy(array)) {
    buffer = copy_array(array, size);
  } else {
    buffer = wrap_bytes(fields->data, size, HOST);
    python.Py_IncRef(buffer->array = array);
  }
  if (buffer == NULL) return NULL;
  atomic_init(&buffer->references, reference);
  return new_handle(buffer, reference, dtype, fields->dims, fields->rank);
}

/* Converts an output to an array. `freeze_outputs` must have run first. */
static PyObject* array_of(const TF_Tensor* output, PyObject* dtype) {
  if (output->dtype == TF_STRING) return array_of_strings(output, dtype);
  return frozen_array(output->buffer, output->data, dtype, output->dims, output->rank);
}

TF_Tensor* FX_InputValue(Inference* c, int index) {
  PyObject* array = c->input_array(index);
  return array ? tensor_of(array, c->node->inputs.slots[index].dtype, LIBRARY) : NULL;
}
