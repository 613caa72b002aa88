/* The runtime is C, and cannot catch. So any C++ file that includes one of our headers lends it
 * this function, and the runtime makes all its calls into the library through it. */
#ifndef FLOWEXEC_CATCHING_H
#define FLOWEXEC_CATCHING_H

#include "tensorflow/c/tf_status.h"

FX_BEGIN_C

/* Fails the load, construction, shape function or call that this thread is running. */
void FX_ReportException(TF_Code code, const char* what);

/* Calls `body`. If that throws, its tasks end before its stack is unwound. */
void FX_CallJoiningTasks(void (*body)(void*), void* data);

/* False if `body` threw. In a library with no C++ it is NULL, which under gold it would not be if
 * it were declared hidden. */
__attribute__((weak)) bool FX_CallCatching(void (*body)(void*), void* data);

FX_END_C

#if defined(__cplusplus) && defined(__cpp_exceptions)

extern "C++" {
#include <exception>
#include <new>

namespace flowexec {
// Unwinds the library's code. The failure is on record by then, so catching this hides nothing.
struct Abandoned {};
}  // namespace flowexec
}

extern "C" bool FX_CallCatching(void (*body)(void*), void* data) {
  try {
    FX_CallJoiningTasks(body, data);
    return true;
  } catch (const flowexec::Abandoned&) {
  } catch (const std::bad_alloc& error) {
    FX_ReportException(TF_RESOURCE_EXHAUSTED, error.what());
  } catch (const std::exception& error) {
    FX_ReportException(TF_UNKNOWN, error.what());
  } catch (const char* text) {
    FX_ReportException(TF_UNKNOWN, text);
  } catch (...) {
    FX_ReportException(TF_UNKNOWN, "it is not a std::exception, so has no message");
  }
  return false;
}

#endif
#endif
