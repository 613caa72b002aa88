// This header has the locks and waits with which a kernel guards state that concurrent steps share.
//
// Once a call or one of its tasks has failed, a wait may be for something that will never happen.
// So each of these waits then gives up, by throwing.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <shared_mutex>

#include "flowexec/cc/countdown.h"

namespace flowexec {

// Calls `attempt(time)`, which waits for up to that time, until it succeeds.
template <typename Attempt>
void RetryUnlessStopping(Attempt attempt) {
  while (!attempt(std::chrono::milliseconds(100))) {
    if (FX_IsStopping()) Abandon();
  }
}

}  // namespace flowexec

namespace tensorflow {

enum LinkerInitialized { LINKER_INITIALIZED };

class mutex {
 public:
  mutex() = default;
  explicit mutex(LinkerInitialized) {}

  bool try_lock() { return lock_.try_lock(); }
  void lock() {
    if (try_lock()) return;
    flowexec::RetryUnlessStopping([this](auto time) { return lock_.try_lock_until(In(time)); });
  }
  void unlock() { lock_.unlock(); }

  bool try_lock_shared() { return lock_.try_lock_shared(); }
  void lock_shared() {
    if (try_lock_shared()) return;
    flowexec::RetryUnlessStopping(
        [this](auto time) { return lock_.try_lock_shared_until(In(time)); });
  }
  void unlock_shared() { lock_.unlock_shared(); }

 private:
  // ThreadSanitizer does not see a lock that is taken with a deadline on the steady clock.
  static std::chrono::system_clock::time_point In(std::chrono::milliseconds time) {
    return std::chrono::system_clock::now() + time;
  }

  std::shared_timed_mutex lock_;
};

using mutex_lock = std::unique_lock<mutex>;
using tf_shared_lock = std::shared_lock<mutex>;

// std::condition_variable_any will not do: it takes the lock back in a destructor, which cannot
// give up by throwing.
class condition_variable {
 public:
  void notify_one() { Notify(&std::condition_variable::notify_one); }
  void notify_all() { Notify(&std::condition_variable::notify_all); }

  template <typename Lock>
  void wait(Lock& lock) {
    WaitWithout(lock, [](State& state, std::unique_lock<std::mutex>& inner) {
      flowexec::RetryUnlessStopping([&, before = state.notices](auto time) {
        if (!inner) inner.lock();
        state.changed.wait_for(inner, time, [&] { return state.notices != before; });
        const bool is_notified = state.notices != before;
        inner.unlock();  // Giving up waits for other tasks, which may notify.
        return is_notified;
      });
      return true;
    });
  }
  template <typename Lock, typename Predicate>
  void wait(Lock& lock, Predicate is_ready) {
    while (!is_ready()) wait(lock);
  }
  template <typename Lock, typename Time>
  std::cv_status wait_until(Lock& lock, Time end) {
    return WaitWithout(lock, [&](State& state, auto& inner) {
      return state.changed.wait_until(inner, end);
    });
  }
  template <typename Lock, typename Time, typename Predicate>
  bool wait_until(Lock& lock, Time end, Predicate is_ready) {
    while (!is_ready()) {
      if (wait_until(lock, end) == std::cv_status::timeout) return is_ready();
    }
    return true;
  }
  template <typename Lock, typename Duration, typename... Predicate>
  auto wait_for(Lock& lock, Duration time, Predicate... is_ready) {
    return wait_until(lock, std::chrono::steady_clock::now() + time, is_ready...);
  }

 private:
  struct State {
    std::mutex guard;
    std::condition_variable changed;
    uint64_t notices = 0;
  };

  void Notify(void (std::condition_variable::*notify)() noexcept) {
    const std::shared_ptr<State> state = state_;
    std::lock_guard inner(state->guard);
    ++state->notices;
    (state->changed.*notify)();
  }

  // The inner lock is taken before the caller's is released, so that no notification is missed.
  template <typename Lock, typename Wait>
  auto WaitWithout(Lock& lock, Wait wait) {
    const std::shared_ptr<State> state = state_;
    std::unique_lock inner(state->guard);
    lock.unlock();
    const auto result = wait(*state, inner);
    inner = {};
    lock.lock();
    return result;
  }

  // The state is shared, since either side may delete this object as soon as it knows of the
  // notification.
  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace tensorflow

namespace absl {

struct Mutex : tensorflow::mutex {
  void Lock() { lock(); }
  void Unlock() { unlock(); }
};

template <typename Lock>
struct MutexLockOf : Lock {
  explicit MutexLockOf(Mutex& mutex) : Lock(mutex) {}
  explicit MutexLockOf(Mutex* mutex) : Lock(*mutex) {}
};
using MutexLock = MutexLockOf<tensorflow::mutex_lock>;
using WriterMutexLock = MutexLock;
using ReaderMutexLock = MutexLockOf<tensorflow::tf_shared_lock>;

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
}  // namespace tensorflow
