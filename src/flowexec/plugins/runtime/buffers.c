/* Counted buffers: our own allocations, a library's (TF_NewTensor), and NumPy's. */

enum { ALIGNMENT = 64 };

typedef struct Buffer {
  atomic_long users;
  void* data;
  size_t size;
  void (*deallocator)(void* data, size_t size, void* argument);
  void* argument;
  void* array; /* the ndarray that owns the bytes, if one does; we hold a reference to it */
  struct Buffer* next_orphan;
} Buffer;

/* Unused buffers whose arrays have yet to be let go of, which needs the GIL. */
static _Atomic(Buffer*) orphans;

static Buffer* new_buffer(Buffer fields) {
  Buffer* buffer = must_have(malloc(sizeof *buffer));
  *buffer = fields;
  atomic_init(&buffer->users, 1);
  return buffer;
}

/* The bytes follow the Buffer in one block. NULL if there is no room. */
static Buffer* allocate_buffer(size_t size) {
  Buffer* buffer = size <= PTRDIFF_MAX / 2 ? malloc(sizeof *buffer + ALIGNMENT + size) : NULL;
  if (buffer == NULL) return NULL;
  char* end = (char*)(buffer + 1);
  *buffer = (Buffer){.users = 1, .data = end + -(uintptr_t)end % ALIGNMENT, .size = size};
  return buffer;
}

static Buffer* retain(Buffer* buffer) {
  atomic_fetch_add_explicit(&buffer->users, 1, memory_order_relaxed);
  return buffer;
}

static void deallocate(void* pointer) {
  Buffer* buffer = pointer;
  buffer->deallocator(buffer->data, buffer->size, buffer->argument);
}

static void release(Buffer* buffer) {
  if (atomic_fetch_sub(&buffer->users, 1) > 1) return;
  if (buffer->array) {
    buffer->next_orphan = orphans;
    while (!atomic_compare_exchange_weak(&orphans, &buffer->next_orphan, buffer)) continue;
    return;
  }
  if (buffer->deallocator) guarded(NULL, deallocate, buffer);
  free(buffer);
}
