// Kernels that use the device's worker threads, or a pool of their own.
#include "doubling.h"
#include "tensorflow/core/lib/core/blocking_counter.h"
#include "tensorflow/core/lib/core/threadpool.h"

using Pool = tensorflow::thread::ThreadPool;

// A task for each item but the first, which the caller does itself.
static void ScheduleAndWait(Pool* pool, Doubling& work) {
  BlockingCounter left(work.size - 1);
  for (int64 item = 1; item < work.size; ++item) {
    pool->Schedule([&, item] {
      CHECK(FastBoundsCheck(pool->CurrentThreadId(), pool->NumThreads()));
      work(item, item + 1);
      left.DecrementCount();
    });
  }
  work(0, 1);
  left.Wait();
}

static void Spread(OpKernelContext* ctx, const string& how, Doubling& work) {
  Pool* pool = ctx->device()->tensorflow_cpu_worker_threads()->workers;
  const int threads = pool->NumThreads();
  if (how == "shard") {
    Shard(threads, pool, work.size, kCostly, std::ref(work));
  } else if (how == "shard on one") {
    Shard(1, pool, work.size, kCostly, std::ref(work));
  } else if (how == "cheap") {
    Shard(threads, pool, work.size, 1, std::ref(work));
  } else if (how == "parallel for") {
    pool->ParallelFor(work.size, kint64max, std::ref(work));
  } else if (how == "blocks") {
    pool->TransformRangeConcurrently(3, work.size, [&](int64 begin, int64 end) {
      CHECK(threads == 1 || (begin % 3 == 0 && end == std::min(begin + 3, work.size)));
      work(begin, end);
    });
  } else if (how == "worker ids") {
    std::vector<std::atomic<bool>> is_taken(threads + 1);
    pool->ParallelForWithWorkerId(work.size, kCostly, [&](int64 begin, int64 end, int id) {
      CHECK(!is_taken.at(id).exchange(true));
      work(begin, end);
      is_taken[id] = false;
    });
  } else if (how == "nested") {
    pool->ParallelFor(work.size, kCostly, [&](int64 begin, int64 end) {
      pool->ParallelFor(end - begin, kCostly, [&](int64 a, int64 b) { work(begin + a, begin + b); });
    });
  } else if (how == "schedule") {
    ScheduleAndWait(pool, work);
  } else if (how == "schedule in a task") {
    Notification done;
    pool->Schedule([&] { ScheduleAndWait(pool, work), done.Notify(); });
    done.WaitForNotification();
  } else if (how == "condition variable") {
    mutex guard;
    condition_variable changed;
    bool is_done = false;
    pool->Schedule([&] {
      work(1, work.size);
      mutex_lock lock(guard);
      is_done = true;
      changed.notify_one();
    });
    work(0, 1);
    mutex_lock lock(guard);
    while (!is_done) changed.wait(lock);
  } else if (how == "readers") {
    mutex guard;
    tf_shared_lock outer(guard);
    Shard(threads, pool, work.size, kCostly, [&](int64 begin, int64 end) {
      tf_shared_lock inner(guard);
      work(begin, end);
    });
  } else if (how == "catching all") {
    try {
      ScheduleAndWait(pool, work);
    } catch (...) {
      if (!work.IsIdle()) std::abort();
    }
  } else if (how == "own pool") {
    Pool own(Env::Default(), "own", 3);
    ScheduleAndWait(&own, work);
  } else if (how == "shard on its own thread") {
    std::thread([&] { Spread(ctx, "shard", work); }).join();
  } else if (how == "schedule on its own thread") {
    std::thread([&] { ScheduleAndWait(pool, work); }).join();
  } else {
    LOG(FATAL) << how;
  }
}

DOUBLING_OP("Spread");
REGISTER_KERNEL_BUILDER(Name("Spread").Device(DEVICE_CPU), DoublingOp<Spread>);

// The same, in a task that calls `done`.
DOUBLING_OP("SpreadLater");
class SpreadLaterOp : public AsyncOpKernel {
 public:
  explicit SpreadLaterOp(OpKernelConstruction* ctx) : AsyncOpKernel(ctx), settings_(ctx) {}
  void ComputeAsync(OpKernelContext* ctx, DoneCallback done) override {
    Pool* pool = ctx->device()->tensorflow_cpu_worker_threads()->workers;
    const bool is_unbounded = settings_.how == "closure";
    auto task = [=] {
      {
        Doubling work(ctx, settings_);
        Spread(ctx, is_unbounded ? "cheap" : settings_.how, work);
        work.Finish();
      }
      done();
    };
    is_unbounded ? ctx->env()->SchedClosure(task) : pool->Schedule(task);
  }

 private:
  Settings settings_;
};
REGISTER_KERNEL_BUILDER(Name("SpreadLater").Device(DEVICE_CPU), SpreadLaterOp);

// It leaves a task that waits at `gate`, throws, and comes to the gate again as it is deleted.
REGISTER_OP("Straggler").Attr("gate: int");
struct StragglerOp : OpKernel {
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* ctx) override {
    int gate;
    OP_REQUIRES_OK(ctx, GetAttr("gate", &gate));
    const std::shared_ptr<void> on_deletion(nullptr, [gate](void*) { wait_at(gate, 'd'); });
    ctx->env()->SchedClosure([gate, on_deletion] {
      wait_at(gate, 'a');
      throw std::runtime_error("thrown too late");
    });
  }
};
REGISTER_KERNEL_BUILDER(Name("Straggler").Device(DEVICE_CPU), StragglerOp);

// It fails with a lock held that its tasks want, after starting a thread that outlives the call.
REGISTER_OP("Entangled");
struct EntangledOp : OpKernel {
  using OpKernel::OpKernel;
  ~EntangledOp() override { is_closing.Notify(); }
  void Compute(OpKernelContext* ctx) override {
    server.reset(ctx->env()->StartThread({}, "server", [this] {
      is_closing.WaitForNotification();
      std::fputs("the server has closed\n", stderr);
    }));
    Notification has_begun, is_consuming;
    condition_variable never;
    ctx->env()->SchedClosure([&] {
      mutex_lock consuming(guard);
      is_consuming.Notify();
      never.wait(consuming, [] { return false; });
    });
    is_consuming.WaitForNotification();
    mutex_lock lock(guard);
    ctx->env()->SchedClosure([&] {
      has_begun.Notify();
      mutex_lock waiting(guard);
    });
    has_begun.WaitForNotification();
    throw std::runtime_error("thrown with a lock held");
  }
  mutex guard;
  Notification is_closing;
  std::unique_ptr<Thread> server;
};
REGISTER_KERNEL_BUILDER(Name("Entangled").Device(DEVICE_CPU), EntangledOp);

REGISTER_OP("PoolSize").Output("threads: int32").Attr("fails_when_made: bool = false");
class PoolSizeOp : public OpKernel {
 public:
  explicit PoolSizeOp(OpKernelConstruction* ctx) : OpKernel(ctx) {
    bool fails;
    OP_REQUIRES_OK(ctx, ctx->GetAttr("fails_when_made", &fails));
    Notification done;
    ctx->device()->tensorflow_cpu_worker_threads()->workers->Schedule([&] {
      CHECK(!fails) << "in a constructor's task";
      done.Notify();
    });
    done.WaitForNotification();
  }
  void Compute(OpKernelContext* ctx) override {
    ctx->set_output(0, Tensor(ctx->device()->tensorflow_cpu_worker_threads()->num_threads));
  }
};
REGISTER_KERNEL_BUILDER(Name("PoolSize").Device(DEVICE_CPU), PoolSizeOp);
