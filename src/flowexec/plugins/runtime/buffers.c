/* This file has reference-counted buffers. Their bytes belong to the runtime, to a library (through
 * TF_NewTensor), or to a NumPy array. */

enum { ALIGNMENT = 64 };

/* One counter holds two counts, so that telling them apart costs nothing. The low half counts the
 * handles that the library was given. The high half counts the host's references: a call's inputs
 * and outputs, and arrays. */
typedef uint64_t Reference;
static const Reference LIBRARY = 1, HOST = (Reference)1 << 32;

typedef struct Buffer {
  _Atomic Reference references;
  void* data;
  size_t size;
  uint64_t maker; /* the ticket of the call in which it was made */
  bool has_strings; /* Strings are constructed and destroyed with the buffer. */
  /* These are set if the bytes came from TF_NewTensor. */
  bool is_library_memory;
  void (*deallocator)(void* data, size_t size, void* argument);
  void* argument;
  /* These are used if an ndarray owns the bytes. The buffer holds a reference to the array. */
  void* array;
  struct Buffer* next_orphan;
  /* This lists the pending outputs in these bytes (see outputs.c). `lock` guards the list. */
  _Atomic(TF_Tensor*) pending;
  pthread_mutex_t lock;
} Buffer;

/* An orphan is an unused buffer whose array has yet to be released, which needs the GIL. */
static _Atomic(Buffer*) orphans;

/* The last large allocation to be freed is kept for reuse. A call frees both the copy of an input
 * and an output, and malloc would return that much to the system, only to fault it in again in the
 * next step. */
static _Atomic(Buffer*) spare;

static bool is_worth_keeping(size_t size) { return size >= 1 << 17 && size <= 1 << 25; }

static Buffer* init_buffer(Buffer* buffer, void* data, size_t size, Reference first) {
  /* The fields are set one by one, since GCC clears a struct of this size with a slow string
   * instruction. */
  atomic_init(&buffer->references, first);
  buffer->data = data;
  buffer->size = size;
  buffer->maker = latest_ticket;
  buffer->has_strings = buffer->is_library_memory = false;
  buffer->deallocator = NULL;
  buffer->array = NULL;
  atomic_init(&buffer->pending, NULL);
  buffer->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  return buffer;
}

static Buffer* wrap_bytes(void* data, size_t size, Reference first) {
  return init_buffer(or_abort(malloc(sizeof(Buffer))), data, size, first);
}

/* Allocates a Buffer and its aligned bytes in one block. Returns NULL if memory runs out. */
static Buffer* allocate_buffer(size_t size, Reference first) {
  Buffer* buffer = is_worth_keeping(size) ? atomic_exchange(&spare, NULL) : NULL;
  if (buffer == NULL || buffer->size != size) {
    Buffer* unsuited = buffer;
    buffer = size <= PTRDIFF_MAX / 2 ? malloc(sizeof *buffer + ALIGNMENT + size) : NULL;
    if (unsuited) free(atomic_exchange(&spare, unsuited));
  }
  if (buffer == NULL) return NULL;
  char* end = (char*)(buffer + 1);
  return init_buffer(buffer, end + -(uintptr_t)end % ALIGNMENT, size, first);
}

/* Allocates uninitialised numbers, or empty strings. Returns NULL if memory runs out. */
static Buffer* allocate_elements(TF_DataType dtype, size_t size, Reference first) {
  Buffer* buffer = allocate_buffer(size, first);
  if (buffer && dtype == TF_STRING) {
    buffer->has_strings = true;
    FX_Strings()->construct(buffer->data, size / element_size(dtype));
  }
  return buffer;
}

static bool is_aligned(const void* data) { return (uintptr_t)data % ALIGNMENT == 0; }

/* Returns whether the library's code still has a way to write to the bytes. */
static bool is_kept(const Buffer* buffer) {
  return buffer->is_library_memory || buffer->references % HOST != 0;
}

static Buffer* retain(Buffer* buffer, Reference reference) {
  atomic_fetch_add_explicit(&buffer->references, reference, memory_order_relaxed);
  return buffer;
}

static void deallocate(void* pointer) {
  Buffer* buffer = pointer;
  buffer->deallocator(buffer->data, buffer->size, buffer->argument);
}

static void release(Buffer* buffer, Reference reference) {
  if (atomic_fetch_sub(&buffer->references, reference) != reference) return;
  if (buffer->array) {
    buffer->next_orphan = orphans;
    while (!atomic_compare_exchange_weak(&orphans, &buffer->next_orphan, buffer)) continue;
    return;
  }
  if (buffer->has_strings) {
    FX_Strings()->destroy(buffer->data, buffer->size / element_size(TF_STRING));
  }
  if (buffer->deallocator) guarded(NULL, deallocate, buffer);
  if (is_worth_keeping(buffer->size) && !buffer->is_library_memory) {
    buffer = atomic_exchange(&spare, buffer);
  }
  free(buffer);
}
