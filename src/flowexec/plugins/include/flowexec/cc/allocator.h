// This header allocates raw memory for a kernel's own use. All of it is the CPU's.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <string>

namespace tensorflow {

namespace port {

inline void* AlignedMalloc(size_t bytes, size_t alignment) {
  void* memory = nullptr;
  return posix_memalign(&memory, std::max(alignment, sizeof(void*)), bytes) ? nullptr : memory;
}
inline void AlignedFree(void* memory) { std::free(memory); }

enum PrefetchHint { PREFETCH_HINT_NTA = 0, PREFETCH_HINT_T0 = 3 };
template <PrefetchHint kHint>
void prefetch(const void* address) {
  __builtin_prefetch(address, 0, kHint);
}

}  // namespace port

// These attributes are ignored.
struct AllocatorAttributes {
  void set_on_host(bool) {}
  void set_gpu_compatible(bool) {}
};

class Allocator {
 public:
  static constexpr size_t kAllocatorAlignment = 64;

  std::string Name() const { return "cpu"; }
  void* AllocateRaw(size_t alignment, size_t bytes) { return port::AlignedMalloc(bytes, alignment); }
  void DeallocateRaw(void* memory) { port::AlignedFree(memory); }
};

inline Allocator* cpu_allocator() {
  static Allocator allocator;
  return &allocator;
}

}  // namespace tensorflow
