// This header has a wait for tasks that gives up when one fails, since that task will never signal.
#pragma once

#include <exception>

#include "flowexec/extensions.h"

namespace flowexec {

// Throws to leave a call that has failed, unless an exception is already unwinding the stack. A
// second exception from a destructor would end the process.
inline void Abandon() {
  if (FX_Abandon() && !std::uncaught_exceptions()) throw Abandoned();
}

class Countdown {
 public:
  explicit Countdown(int64_t count) : count_(count) {}
  Countdown(const Countdown&) = delete;
  Countdown& operator=(const Countdown&) = delete;

  // Returns true for the arrival that completes the count.
  bool Arrive() { return FX_CountDown(&count_); }
  bool IsComplete() const { return __atomic_load_n(&count_, __ATOMIC_ACQUIRE) <= 0; }
  void Wait() const {
    if (!FX_WaitForZero(&count_)) Abandon();
  }

 private:
  int64_t count_;
};

}  // namespace flowexec
