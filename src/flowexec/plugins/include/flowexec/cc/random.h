// This header gives the same random numbers as TensorFlow for the same seeds. The generator is
// Philox 4x32-10, from Salmon and others, "Parallel random numbers: as easy as 1, 2, 3" (2011).
#pragma once

#include <random>

#include "flowexec/cc/op_kernel.h"
#include "flowexec/cc/synchronization.h"

namespace tensorflow {

namespace random {

inline uint64 New64() {
  std::random_device source;
  return std::uniform_int_distribution<uint64>()(source);
}

class PhiloxRandom {
 public:
  static constexpr int kResultElementCount = 4, kElementCost = 10;
  using ResultElementType = uint32;
  using ResultType = std::array<uint32, kResultElementCount>;

  PhiloxRandom() = default;
  explicit PhiloxRandom(uint64 key) : key_(key) {}
  PhiloxRandom(uint64 key, uint64 stream) : key_(key), high_(stream) {}

  void Skip(uint64 results) { high_ += __builtin_add_overflow(low_, results, &low_); }

  ResultType operator()() {
    ResultType x = {Low(low_), High(low_), Low(high_), High(high_)};
    for (uint32 round = 0; round < 10; ++round) {
      const uint64 even = uint64{0xD2511F53} * x[0], odd = uint64{0xCD9E8D57} * x[2];
      x = {High(odd) ^ x[1] ^ (Low(key_) + round * 0x9E3779B9), Low(odd),
           High(even) ^ x[3] ^ (High(key_) + round * 0xBB67AE85), Low(even)};
    }
    Skip(1);
    return x;
  }

 private:
  static uint32 Low(uint64 x) { return static_cast<uint32>(x); }
  static uint32 High(uint64 x) { return static_cast<uint32>(x >> 32); }

  uint64 key_ = 0, low_ = 0, high_ = 0;  // The last two are the counter.
};

class SimplePhilox {
 public:
  explicit SimplePhilox(PhiloxRandom* source) : source_(source) {}

  uint32 Rand32() {
    if (used_ == words_.size()) words_ = (*source_)(), used_ = 0;
    return words_[used_++];
  }
  uint64 Rand64() {
    const uint64 low = Rand32();
    return low | uint64{Rand32()} << 32;
  }
  // These return a number in [0, 1), with as many random bits as the type's fraction has.
  float RandFloat() { return (Rand32() & 0x7FFFFF) * 0x1p-23f; }
  double RandDouble() {
    const uint64 high = Rand32() & 0xFFFFF;
    return (high << 32 | Rand32()) * 0x1p-52;
  }
  uint32 Uniform(uint32 limit) { return Below(limit, &SimplePhilox::Rand32); }
  uint64 Uniform64(uint64 limit) { return Below(limit, &SimplePhilox::Rand64); }
  bool OneIn(uint32 count) { return Uniform(count) == 0; }

 private:
  // Returns a uniform number below `limit`. The lowest draws are rejected, so that `limit` divides
  // the number of those that remain.
  template <typename Word>
  Word Below(Word limit, Word (SimplePhilox::*draw)()) {
    const bool divides_all = (limit & (limit - 1)) == 0;
    const Word rejected = divides_all ? 0 : ~Word{0} % limit + 1;
    Word word = (this->*draw)();
    while (word < rejected) word = (this->*draw)();
    return limit ? word % limit : 0;
  }

  PhiloxRandom* source_;
  PhiloxRandom::ResultType words_ = {};
  size_t used_ = words_.size();
};

}  // namespace random

// Gives each call of a kernel its own range of one sequence.
class GuardedPhiloxRandom {
 public:
  Status Init(OpKernelConstruction* ctx) {
    int64 seed, seed2;
    TF_RETURN_IF_ERROR(ctx->GetAttr("seed", &seed));
    TF_RETURN_IF_ERROR(ctx->GetAttr("seed2", &seed2));
    Init(seed, seed2);
    return OkStatus();
  }
  // If both seeds are zero, the sequence is seeded at random.
  void Init(int64 seed, int64 seed2) {
    if (seed == 0 && seed2 == 0) seed = random::New64(), seed2 = random::New64();
    next_ = random::PhiloxRandom(seed, seed2);
  }

  random::PhiloxRandom ReserveSamples128(int64 count) {
    mutex_lock lock(mutex_);
    const random::PhiloxRandom reserved = next_;
    next_.Skip(count);
    return reserved;
  }
  random::PhiloxRandom ReserveSamples32(int64 count) { return ReserveSamples128((count + 3) / 4); }
  random::PhiloxRandom ReserveRandomOutputs(int64 count, int samples_for_each) {
    return ReserveSamples128(count * samples_for_each);
  }

 private:
  mutex mutex_;
  random::PhiloxRandom next_;
};

}  // namespace tensorflow
