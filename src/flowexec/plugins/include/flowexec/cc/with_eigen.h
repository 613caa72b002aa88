// A build with the real Eigen includes this before each source, as it has to come before Eigen's
// own headers. It makes an error inside Eigen fail the step instead of ending the process.
#pragma once

#ifdef __cplusplus

#define FX_WITH_EIGEN

#if !__has_include(<Eigen/Core>)
#error "flowexec found no Eigen"
#endif

#include "flowexec/cc/countdown.h"

namespace flowexec {
[[noreturn]] __attribute__((cold, noinline)) inline void FailEigenAssertion(const char* message) {
  FX_Fatal(TF_INTERNAL, message);
  throw Abandoned();
}
}  // namespace flowexec

#if !defined(NDEBUG) && !defined(EIGEN_NO_DEBUG)
#define eigen_assert(...) \
  ((__VA_ARGS__) ? (void)0 : ::flowexec::FailEigenAssertion("Eigen requires " #__VA_ARGS__))
#endif

// Eigen's own barrier would wait for ever for a task that has thrown. Defining its header's guard
// leaves it out.
#define EIGEN_CXX11_THREADPOOL_BARRIER_H

namespace Eigen {

class Barrier : public flowexec::Countdown {
 public:
  Barrier(unsigned int count) : Countdown(count) {}
  void Notify() { Arrive(); }
};

struct Notification : Barrier {
  Notification() : Barrier(1) {}
};

}  // namespace Eigen

#endif
