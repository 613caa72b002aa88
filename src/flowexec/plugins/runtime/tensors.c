/* This file has tensor handles. Each sees `size` bytes of its buffer, at least what its shape
 * needs. */

struct TF_Tensor {
  TF_DataType dtype;
  int rank;
  int64_t count;
  Buffer* buffer;
  Reference reference;
  char* data;
  size_t size;
  /* These describe a pending output (see outputs.c). If `ticket` is 0, the other four are unset. */
  uint64_t ticket;
  TF_Tensor* next_pending;
  Buffer* snapshot;
  bool is_set_by_helper; /* It was set by a task, or on a thread that the kernel started. */
  pthread_t helper;
  int64_t dims[FX_MAX_RANK];
};

/* Returns the number of elements in a shape, or -1 with `status` set if no tensor could have it. */
static int64_t count_elements(TF_DataType dtype, const int64_t* dims, int rank, TF_Status* status) {
  int64_t count = 1, bytes = (int64_t)element_size(dtype);
  if (bytes == 0) {
    refuse(status, TF_UNIMPLEMENTED, "a C or C++ tensor cannot hold %s", FX_DataTypeName(dtype));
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

/* Refuses strings, which are C++ objects that the C API has no way to fill in. */
static bool check_c_dtype(TF_DataType dtype, TF_Status* status) {
  if (dtype != TF_STRING) return true;
  return refuse(status, TF_UNIMPLEMENTED, "a tensor of the C API cannot hold strings");
}

static void set_dtype_and_shape(TF_Tensor* tensor, TF_DataType dtype, const int64_t* dims,
                                int rank) {
  tensor->dtype = dtype;
  tensor->rank = rank;
  tensor->count = 1;
  for (int axis = 0; axis < rank; ++axis) tensor->count *= tensor->dims[axis] = dims[axis];
}

/* Returns a handle on all of `buffer`, which takes over the caller's reference. */
static TF_Tensor* new_handle(Buffer* buffer, Reference reference, TF_DataType dtype,
                             const int64_t* dims, int rank) {
  TF_Tensor* tensor = or_abort(malloc(sizeof *tensor));
  tensor->buffer = buffer;
  tensor->reference = reference;
  tensor->data = buffer->data;
  tensor->size = buffer->size;
  tensor->ticket = 0;
  set_dtype_and_shape(tensor, dtype, dims, rank);
  return tensor;
}

static TF_Tensor* share(const TF_Tensor* tensor, Reference reference) {
  Buffer* buffer = retain(tensor->buffer, reference);
  TF_Tensor* second = new_handle(buffer, reference, tensor->dtype, tensor->dims, tensor->rank);
  second->data = tensor->data;
  second->size = tensor->size;
  return second;
}

static size_t bytes_in(const TF_Tensor* tensor) {
  return (size_t)tensor->count * element_size(tensor->dtype);
}

static TF_Tensor* allocate_tensor(TF_DataType dtype, const int64_t* dims, int rank, size_t least,
                                  TF_Status* status) {
  int64_t count = count_elements(dtype, dims, rank, status);
  if (count < 0) return NULL;
  size_t needed = (size_t)count * element_size(dtype), size = needed > least ? needed : least;
  Buffer* buffer = allocate_elements(dtype, size, LIBRARY);
  if (buffer == NULL) {
    refuse(status, TF_RESOURCE_EXHAUSTED, "no memory for a tensor of %zu bytes", size);
    return NULL;
  }
  succeed(status);
  return new_handle(buffer, LIBRARY, dtype, dims, rank);
}

/* Reports an error in `status` as a misuse of `function`, which has no status parameter. */
static void report(TF_Status* status, const char* function) {
  if (status->code != TF_OK) misuse(status->code, "%s: %s", function, status->message);
  free(status->message);
}

TF_Tensor* FX_AllocateTensor(TF_DataType dtype, const int64_t* dims, int rank, TF_Status* status) {
  return allocate_tensor(dtype, dims, rank, 0, status);
}

TF_Tensor* TF_AllocateTensor(TF_DataType dtype, const int64_t* dims, int rank, size_t len) {
  TF_Status status = {0};
  TF_Tensor* tensor =
      check_c_dtype(dtype, &status) ? allocate_tensor(dtype, dims, rank, len, &status) : NULL;
  report(&status, __func__);
  return tensor;
}

TF_Tensor* TF_NewTensor(TF_DataType dtype, const int64_t* dims, int rank, void* data, size_t len,
                        void (*deallocator)(void*, size_t, void*), void* argument) {
  Buffer* given = wrap_bytes(data, len, LIBRARY);
  given->is_library_memory = true;
  given->deallocator = deallocator;
  given->argument = argument;
  TF_Status status = {0};
  TF_Tensor* tensor = NULL;
  int64_t count = check_c_dtype(dtype, &status) ? count_elements(dtype, dims, rank, &status) : -1;
  if (count >= 0 && (size_t)count * TF_DataTypeSize(dtype) <= (data ? len : 0)) {
    if (data && is_aligned(data)) {
      tensor = new_handle(retain(given, LIBRARY), LIBRARY, dtype, dims, rank);
    } else if ((tensor = allocate_tensor(dtype, dims, rank, len, &status)) && data) {
      memcpy(tensor->data, data, len);
    }
  }
  release(given, LIBRARY);
  report(&status, __func__);
  return tensor;
}

TF_Tensor* FX_ShareTensor(const TF_Tensor* tensor) { return share(tensor, LIBRARY); }

TF_Tensor* FX_SliceTensor(const TF_Tensor* tensor, TF_DataType dtype, int64_t start,
                          int64_t count) {
  TF_Tensor* part = FX_ShareTensor(tensor);
  set_dtype_and_shape(part, dtype, &count, 1);
  part->data += (size_t)start * element_size(dtype);
  part->size = bytes_in(part);
  return part;
}

bool FX_HaveOneBuffer(const TF_Tensor* a, const TF_Tensor* b) {
  return a->buffer->data == b->buffer->data; /* One array may be behind two Buffers. */
}

void TF_DeleteTensor(TF_Tensor* tensor) {
  if (tensor) release(tensor->buffer, tensor->reference);
  free(tensor);
}

/* Returns `tensor`. A NULL handle fails the step, and reads as an empty scalar so that the kernel
 * can return safely. */
static const TF_Tensor* non_null(const TF_Tensor* tensor, const char* function) {
  static Buffer nothing;
  static const TF_Tensor absent = {TF_FLOAT, .buffer = &nothing};
  if (tensor == NULL) misuse(TF_INTERNAL, "%s was given a NULL tensor", function);
  return tensor ? tensor : &absent;
}

TF_DataType TF_TensorType(const TF_Tensor* tensor) { return non_null(tensor, __func__)->dtype; }

int TF_NumDims(const TF_Tensor* tensor) { return non_null(tensor, __func__)->rank; }

int64_t TF_Dim(const TF_Tensor* tensor, int axis) {
  tensor = non_null(tensor, __func__);
  if (axis >= 0 && axis < tensor->rank) return tensor->dims[axis];
  misuse(TF_OUT_OF_RANGE, "TF_Dim: shape %s has no axis %d",
         show_shape(tensor->dims, tensor->rank).text, axis);
  return 0;
}

int64_t TF_TensorElementCount(const TF_Tensor* tensor) { return non_null(tensor, __func__)->count; }

size_t TF_TensorByteSize(const TF_Tensor* tensor) { return non_null(tensor, __func__)->size; }

size_t TF_TensorDefaultAlignment(void) { return ALIGNMENT; }

bool TF_TensorIsAligned(const TF_Tensor* tensor) {
  tensor = non_null(tensor, __func__);
  return is_aligned(tensor->data) || tensor->count == 0;
}

void TF_SetShape(TF_Tensor* tensor, const int64_t* dims, int rank) {
  if (non_null(tensor, __func__) != tensor) return;
  TF_Status status = {0};
  int64_t count = count_elements(tensor->dtype, dims, rank, &status);
  if (count >= 0 && (size_t)count * element_size(tensor->dtype) > tensor->size) {
    refuse(&status, TF_INVALID_ARGUMENT, "shape %s does not fit in %zu bytes",
           show_shape(dims, rank).text, tensor->size);
  } else if (count >= 0) {
    set_dtype_and_shape(tensor, tensor->dtype, dims, rank);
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
  if ((dtype == TF_STRING) != (from->dtype == TF_STRING)) {
    refuse(status, TF_INVALID_ARGUMENT, "strings cannot be read as numbers, or numbers as strings");
    return;
  }
  if ((size_t)count * element_size(dtype) != bytes_in(from)) {
    refuse(status, TF_INVALID_ARGUMENT, "cannot read %s%s as %s%s: their bytes differ in number",
           FX_DataTypeName(from->dtype), show_shape(from->dims, from->rank).text,
           FX_DataTypeName(dtype), show_shape(dims, rank).text);
    return;
  }
  Buffer* old = to->buffer;
  to->buffer = retain(from->buffer, to->reference);
  to->data = from->data;
  to->size = from->size;
  release(old, to->reference);
  set_dtype_and_shape(to, dtype, dims, rank);
  succeed(status);
}
