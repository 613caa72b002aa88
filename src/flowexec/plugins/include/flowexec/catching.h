/* The runtime is C, and cannot catch exceptions. So any C++ file that includes one of our headers
 * defines FX_CallCatching, and the runtime makes all its calls into the library through that. */
#ifndef FLOWEXEC_CATCHING_H
#define FLOWEXEC_CATCHING_H

#include "tensorflow/c/tf_status.h"

FX_BEGIN_C

/* Fails the load, construction, shape function or call that this thread is running. */
void FX_ReportException(TF_Code code, const char* what);

/* Calls `body`. If that throws, its tasks end before its stack is unwound. */
void FX_CallJoiningTasks(void (*body)(void*), void* data);

/* Calls `body`, and returns false if it threw. In a library with no C++, this symbol is NULL. It is
 * not declared hidden, since under gold it would then not be NULL. */
__attribute__((weak)) bool FX_CallCatching(void (*body)(void*), void* data);

FX_END_C

#if defined(__cplusplus) && defined(__cpp_exceptions)

extern "C++" {
#include <exception>
#include <new>

namespace flowexec {
// This is thrown to unwind the library's code. The failure is already recorded by then, so catching
// it hides nothing.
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
