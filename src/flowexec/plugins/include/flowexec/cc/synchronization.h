// The lock with which a kernel guards state that concurrent steps share, and its waits for tasks.
#pragma once

#include <condition_variable>
#include <mutex>

#include "flowexec/cc/countdown.h"

namespace absl {

struct Mutex : std::mutex {
  void Lock() { lock(); }
  void Unlock() { unlock(); }
};

struct MutexLock : std::lock_guard<std::mutex> {
  explicit MutexLock(Mutex& mutex) : lock_guard(mutex) {}
  explicit MutexLock(Mutex* mutex) : lock_guard(*mutex) {}
};

class BlockingCounter : private flowexec::Countdown {
 public:
  explicit BlockingCounter(int count) : Countdown(count) {}
  bool DecrementCount() { return Arrive(); }
  using Countdown::Wait;
};

class Notification : private flowexec::Countdown {
 public:
  Notification() : Countdown(1) {}
  void Notify() { Arrive(); }
  bool HasBeenNotified() const { return IsComplete(); }
  void WaitForNotification() const { Wait(); }
};

}  // namespace absl

namespace tensorflow {

using absl::BlockingCounter;
using absl::Notification;
using condition_variable = std::condition_variable;
using mutex = std::mutex;
using mutex_lock = std::unique_lock<std::mutex>;
using tf_shared_lock = mutex_lock;  // Readers take turns too.

}  // namespace tensorflow
