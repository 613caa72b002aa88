/* Tensor handles. A buffer always has at least the bytes that its handles' shapes need. */

struct TF_Tensor {
  TF_DataType dtype;
  int rank;
  int64_t count;
  Buffer* buffer;
  int64_t dims[FX_MAX_RANK];
};

/* The elements in a shape, or -1 with `status` set if no tensor could have it. */
static int64_t count_elements(TF_DataType dtype, const int64_t* dims, int rank, TF_Status* status) {
  int64_t count = 1, bytes = (int64_t)TF_DataTypeSize(dtype);
  if (bytes == 0) {
    refuse(status, TF_UNIMPLEMENTED, "a native tensor cannot hold %s", FX_DataTypeName(dtype));
    return -1;
  }
  if (rank < 0 || rank > FX_MAX_RANK || (rank && dims == NULL)) {
    refuse(status, TF_INVALID_ARGUMENT, "a tensor has 0 to %d dimensions, not %d%s", FX_MAX_RANK,
           rank, dims ? "" : " at NULL");
    return -1;
  }
  for (int axis = 0; axis < rank; ++axis) {
    if (dims[axis] < 0 || (dims[axis] && __builtin_mul_overflow(bytes, dims[axis], &bytes))) {
      refuse(status, TF_INVALID_ARGUMENT, "axis %d of a tensor cannot have %" PRId64 " elements",
             axis, dims[axis]);
      return -1;
    }
    count *= dims[axis];
  }
  return count;
}

static void set_form(TF_Tensor* tensor, TF_DataType dtype, const int64_t* dims, int rank) {
  tensor->dtype = dtype;
  tensor->rank = rank;
  tensor->count = 1;
  for (int axis = 0; axis < rank; ++axis) tensor->count *= tensor->dims[axis] = dims[axis];
}

/* Takes over the caller's share in `buffer`. */
static TF_Tensor* new_handle(Buffer* buffer, TF_DataType dtype, const int64_t* dims, int rank) {
  TF_Tensor* tensor = must_have(malloc(sizeof *tensor));
  tensor->buffer = buffer;
  set_form(tensor, dtype, dims, rank);
  return tensor;
}

static size_t bytes_in(const TF_Tensor* tensor) {
  return (size_t)tensor->count * TF_DataTypeSize(tensor->dtype);
}

static TF_Tensor* allocate_tensor(TF_DataType dtype, const int64_t* dims, int rank, size_t least,
                                  TF_Status* status) {
  int64_t count = count_elements(dtype, dims, rank, status);
  if (count < 0) return NULL;
  size_t needed = (size_t)count * TF_DataTypeSize(dtype), size = needed > least ? needed : least;
  Buffer* buffer = allocate_buffer(size);
  if (buffer == NULL) {
    refuse(status, TF_RESOURCE_EXHAUSTED, "no memory for a tensor of %zu bytes", size);
    return NULL;
  }
  succeed(status);
  return new_handle(buffer, dtype, dims, rank);
}

/* For a function that has no status of its own. */
static void report(TF_Status* status, const char* function) {
  if (status->code != TF_OK) misuse(status->code, "%s: %s", function, status->message);
  free(status->message);
}

TF_Tensor* FX_AllocateTensor(TF_DataType dtype, const int64_t* dims, int rank, TF_Status* status) {
  return allocate_tensor(dtype, dims, rank, 0, status);
}

TF_Tensor* TF_AllocateTensor(TF_DataType dtype, const int64_t* dims, int rank, size_t len) {
  TF_Status status = {0};
  TF_Tensor* tensor = allocate_tensor(dtype, dims, rank, len, &status);
  report(&status, __func__);
  return tensor;
}

/* NumPy and C both need elements to lie on their natural boundaries. */
static bool suits(const void* data, TF_DataType dtype) {
  size_t parts = dtype == TF_COMPLEX64 || dtype == TF_COMPLEX128 ? 2 : 1;
  return (uintptr_t)data % (TF_DataTypeSize(dtype) / parts) == 0;
}

TF_Tensor* TF_NewTensor(TF_DataType dtype, const int64_t* dims, int rank, void* data, size_t len,
                        void (*deallocator)(void*, size_t, void*), void* argument) {
  Buffer* given = new_buffer(
      (Buffer){.data = data, .size = len, .deallocator = deallocator, .argument = argument});
  TF_Status status = {0};
  TF_Tensor* tensor = NULL;
  int64_t count = count_elements(dtype, dims, rank, &status);
  if (count >= 0 && (size_t)count * TF_DataTypeSize(dtype) <= (data ? len : 0)) {
    if (data && suits(data, dtype)) {
      tensor = new_handle(retain(given), dtype, dims, rank);
    } else if ((tensor = allocate_tensor(dtype, dims, rank, len, &status)) && data) {
      memcpy(tensor->buffer->data, data, len);
    }
  }
  release(given);
  report(&status, __func__);
  return tensor;
}

TF_Tensor* FX_ShareTensor(const TF_Tensor* tensor) {
  return new_handle(retain(tensor->buffer), tensor->dtype, tensor->dims, tensor->rank);
}

void TF_DeleteTensor(TF_Tensor* tensor) {
  if (tensor) release(tensor->buffer);
  free(tensor);
}

/* A NULL handle fails the step, and reads as an empty scalar so that the kernel can get out. */
static const TF_Tensor* present(const TF_Tensor* tensor, const char* function) {
  static Buffer nothing;
  static const TF_Tensor absent = {TF_FLOAT, .buffer = &nothing};
  if (tensor == NULL) misuse(TF_INTERNAL, "%s was given a NULL tensor", function);
  return tensor ? tensor : &absent;
}

TF_DataType TF_TensorType(const TF_Tensor* tensor) { return present(tensor, __func__)->dtype; }

int TF_NumDims(const TF_Tensor* tensor) { return present(tensor, __func__)->rank; }

int64_t TF_Dim(const TF_Tensor* tensor, int axis) {
  tensor = present(tensor, __func__);
  if (axis >= 0 && axis < tensor->rank) return tensor->dims[axis];
  misuse(TF_OUT_OF_RANGE, "TF_Dim: shape %s has no axis %d",
         show_shape(tensor->dims, tensor->rank).text, axis);
  return 0;
}

int64_t TF_TensorElementCount(const TF_Tensor* tensor) { return present(tensor, __func__)->count; }

size_t TF_TensorByteSize(const TF_Tensor* tensor) {
  return present(tensor, __func__)->buffer->size;
}

void* TF_TensorData(const TF_Tensor* tensor) { return present(tensor, __func__)->buffer->data; }

size_t TF_TensorDefaultAlignment(void) { return ALIGNMENT; }

bool TF_TensorIsAligned(const TF_Tensor* tensor) {
  return (uintptr_t)TF_TensorData(tensor) % ALIGNMENT == 0 || TF_TensorElementCount(tensor) == 0;
}

void TF_SetShape(TF_Tensor* tensor, const int64_t* dims, int rank) {
  if (present(tensor, __func__) != tensor) return;
  TF_Status status = {0};
  int64_t count = count_elements(tensor->dtype, dims, rank, &status);
  if (count >= 0 && (size_t)count * TF_DataTypeSize(tensor->dtype) > tensor->buffer->size) {
    refuse(&status, TF_INVALID_ARGUMENT, "shape %s does not fit in %zu bytes",
           show_shape(dims, rank).text, tensor->buffer->size);
  } else if (count >= 0) {
    set_form(tensor, tensor->dtype, dims, rank);
  }
  report(&status, __func__);
}

void TF_TensorBitcastFrom(const TF_Tensor* from, TF_DataType dtype, TF_Tensor* to,
                          const int64_t* dims, int rank, TF_Status* status) {
  if (from == NULL || to == NULL) {
    refuse(status, TF_INVALID_ARGUMENT, "TF_TensorBitcastFrom was given a NULL tensor");
    return;
  }
  int64_t count = count_elements(dtype, dims, rank, status);
  if (count < 0) return;
  if ((size_t)count * TF_DataTypeSize(dtype) != bytes_in(from)) {
    refuse(status, TF_INVALID_ARGUMENT, "cannot read %s%s as %s%s: their bytes differ in number",
           FX_DataTypeName(from->dtype), show_shape(from->dims, from->rank).text,
           FX_DataTypeName(dtype), show_shape(dims, rank).text);
    return;
  }
  Buffer* old = to->buffer;
  to->buffer = retain(from->buffer);
  release(old);
  set_form(to, dtype, dims, rank);
  succeed(status);
}
