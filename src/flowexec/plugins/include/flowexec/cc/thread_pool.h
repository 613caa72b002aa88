// This header runs work on other threads, with ThreadPool, Shard, and the Env that starts threads.
#pragma once

#include <chrono>
#include <functional>
#include <thread>

#include "flowexec/cc/checks.h"
#include "flowexec/cc/countdown.h"
#include "flowexec/cc/types.h"

namespace flowexec {

inline void Schedule(FX_Pool* pool, std::function<void()> task, FX_TaskUse use = FX_FOR_POOL) {
  using Task = std::function<void()>;
  const FX_Closure closure = {[](void* held) { (*static_cast<Task*>(held))(); },
                              [](void* held) { delete static_cast<Task*>(held); },
                              new Task(std::move(task))};
  if (FX_Schedule(pool, closure, use)) return;
  closure.destroy(closure.data);
  Fail(TF_RESOURCE_EXHAUSTED, "cannot start a thread");
}

// Calls `work(begin, end, worker)` on runs of `size` items, on up to `workers` threads.
template <typename Work>
void ForEachBlock(FX_Pool* pool, int workers, int64_t total, int64_t size, const Work& work) {
  if (total <= 0) return;
  const int64_t blocks = (total - 1) / size + 1;
  auto run = [&](int64_t block, int worker) {
    work(block * size, block + 1 < blocks ? (block + 1) * size : total, worker);
  };
  if (workers <= 1 || blocks == 1) {
    for (int64_t block = 0; block < blocks; ++block) run(block, 0);
    return;
  }
  const auto body = [](void* held, int64_t block, int worker) {
    (*static_cast<decltype(run)*>(held))(block, worker);
  };
  const int wanted = static_cast<int>(std::min<int64_t>(workers, blocks));
  if (!FX_ParallelFor(pool, blocks, wanted, body, &run)) Abandon();
}

// Returns a block size that gives at most `most` blocks, each worth waking a thread for.
inline int64_t BlockSize(int64_t total, int64_t cycles_per_item, int64_t most) {
  constexpr double kCyclesPerBlock = 50'000;
  const double worth = static_cast<double>(total) * cycles_per_item / kCyclesPerBlock;
  const auto blocks = static_cast<int64_t>(std::clamp<double>(worth, 1, most));
  return (total - 1) / blocks + 1;
}

}  // namespace flowexec

namespace tensorflow {

class Env;

// These options are ignored.
struct ThreadOptions {
  size_t stack_size = 0, guard_size = 0;
  int numa_node = -1;
};

namespace thread {

class ThreadPool {
 public:
  enum class SchedulingStrategy { kAdaptive, kFixedBlockSize };

  struct SchedulingParams {
    SchedulingParams(SchedulingStrategy strategy, std::optional<int64> cost_per_unit,
                     std::optional<int64> block_size)
        : strategy(strategy), cost_per_unit(cost_per_unit), block_size(block_size) {}
    SchedulingStrategy strategy;
    std::optional<int64> cost_per_unit, block_size;
  };

  // Makes a pool of the kernel's own, whose destructor waits for its tasks.
  ThreadPool(Env*, const string&, int threads) {
    CHECK_GE(threads, 1);
    own_ = FX_NewPool(threads);
  }
  ThreadPool(Env* env, const ThreadOptions&, const string& name, int threads, bool = true)
      : ThreadPool(env, name, threads) {}
  TF_DISALLOW_COPY_AND_ASSIGN(ThreadPool);
  ~ThreadPool() {
    if (own_) FX_DeletePool(own_);
  }

  // Returns the CPU device's pool. It is never deleted, as its threads may outlive `main`.
  static ThreadPool* Shared() {
    static auto* shared = new ThreadPool();
    return shared;
  }

  int NumThreads() const { return FX_PoolSize(pool()); }
  int CurrentThreadId() const { return FX_CurrentThreadId(pool()); }
  void Schedule(std::function<void()> task) { flowexec::Schedule(pool(), std::move(task)); }

  using Work = std::function<void(int64, int64)>;
  using WorkWithId = std::function<void(int64, int64, int)>;

  // `cost` is the cycles that one item takes, or a SchedulingParams.
  template <typename Cost>
  void ParallelFor(int64 total, const Cost& cost, const Work& work) {
    Run(workers(), total, BlockSize(total, cost), work);
  }
  template <typename Cost>
  void ParallelForWithWorkerId(int64 total, const Cost& cost, const WorkWithId& work) {
    flowexec::ForEachBlock(pool(), workers(), total, BlockSize(total, cost), work);
  }
  void TransformRangeConcurrently(int64 block_size, int64 total, const Work& work) {
    Run(workers(), total, FixedBlockSize(total, block_size), work);
  }
  int NumShardsUsedByFixedBlockSizeScheduling(int64 total, int64 block_size) const {
    return total <= 0 ? 1 : static_cast<int>((total - 1) / FixedBlockSize(total, block_size) + 1);
  }
  int NumShardsUsedByTransformRangeConcurrently(int64 block_size, int64 total) const {
    return NumShardsUsedByFixedBlockSizeScheduling(total, block_size);
  }

  // This implements the free function Shard.
  void Shard(int max_parallelism, int64 total, int64 cost, const Work& work) {
    if (max_parallelism > 1 && max_parallelism >= NumThreads()) {
      ParallelFor(total, cost, work);
      return;
    }
    const int most = std::clamp(max_parallelism, 1, workers());
    Run(most, total, flowexec::BlockSize(total, cost, most), work);
  }

#ifdef FX_WITH_EIGEN
  Eigen::ThreadPoolInterface* AsEigenThreadPool() const { return &for_eigen_; }
#endif

 private:
  // Each worker has several blocks, so that a thread that starts late or is delayed matters little.
  static constexpr int kBlocksPerWorker = 4;

  ThreadPool() = default;

  FX_Pool* pool() const { return own_ ? own_ : FX_SharedPool(); }
  int workers() const { return std::min(NumThreads(), FX_PoolSize(FX_SharedPool())); }

  int64 FixedBlockSize(int64 total, int64 size) const {
    return size <= 0 || NumThreads() == 1 ? total : size;
  }
  int64 BlockSize(int64 total, int64 cost) const {
    return flowexec::BlockSize(total, cost, workers() > 1 ? kBlocksPerWorker * workers() : 1);
  }
  int64 BlockSize(int64 total, const SchedulingParams& params) const {
    const bool is_fixed = params.strategy == SchedulingStrategy::kFixedBlockSize;
    return is_fixed ? FixedBlockSize(total, params.block_size.value())
                    : BlockSize(total, params.cost_per_unit.value());
  }
  void Run(int workers, int64 total, int64 size, const Work& work) {
    flowexec::ForEachBlock(pool(), workers, total, size,
                           [&](int64 begin, int64 end, int) { work(begin, end); });
  }

#ifdef FX_WITH_EIGEN
  mutable struct ForEigen : Eigen::ThreadPoolInterface {
    explicit ForEigen(const ThreadPool* owner) : owner(owner) {}
    int NumThreads() const override { return owner->NumThreads(); }
    int CurrentThreadId() const override { return owner->CurrentThreadId(); }
    void Schedule(std::function<void()> task) override {
      flowexec::Schedule(owner->pool(), std::move(task), FX_FOR_ANYONE);
    }
    const ThreadPool* owner;
  } for_eigen_{this};
#endif

  FX_Pool* own_ = nullptr;
};

}  // namespace thread

inline void Shard(int max_parallelism, thread::ThreadPool* workers, int64 total,
                  int64 cost_per_unit, std::function<void(int64, int64)> work) {
  (workers ? workers : thread::ThreadPool::Shared())
      ->Shard(max_parallelism, total, cost_per_unit, work);
}

// The destructor waits for the thread's function to return.
class Thread {
 public:
  explicit Thread(std::function<void()> body) {
    flowexec::Schedule(pool_.get(), std::move(body), FX_DETACHED);
  }

 private:
  std::unique_ptr<FX_Pool, void (*)(FX_Pool*)> pool_{FX_NewPool(1), FX_DeletePool};
};

// This Env has a clock and starts threads, but has no file system.
class Env {
 public:
  static Env* Default() {
    static Env env;
    return &env;
  }

  static uint64 NowNanos() {
    return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
  }
  static uint64 NowMicros() { return NowNanos() / 1'000; }
  static uint64 NowSeconds() { return NowNanos() / 1'000'000'000; }
  static void SleepForMicroseconds(int64 micros) {
    std::this_thread::sleep_for(std::chrono::microseconds(micros));
  }

  // A task may block, so the pool is unbounded and no task waits for another's thread.
  static void SchedClosure(std::function<void()> task) {
    static FX_Pool* unbounded = FX_NewPool(kint32max);
    flowexec::Schedule(unbounded, std::move(task));
  }
  static Thread* StartThread(const ThreadOptions&, const string&, std::function<void()> body) {
    return new Thread(std::move(body));
  }
};

using EnvTime = Env;

namespace port {
inline int MaxParallelism() { return FX_PoolSize(FX_SharedPool()); }
inline int NumSchedulableCPUs() { return MaxParallelism(); }
}  // namespace port

}  // namespace tensorflow
