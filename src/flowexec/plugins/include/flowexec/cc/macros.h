// This header has attributes and small macros. It is valid C too, since C sources include it.
#pragma once

#define TF_EXPORT
#define TF_PACKED __attribute__((packed))
#define TF_ATTRIBUTE_UNUSED __attribute__((unused))
#define TF_ATTRIBUTE_NORETURN __attribute__((noreturn))
#define TF_ATTRIBUTE_NOINLINE __attribute__((noinline))
#define TF_ATTRIBUTE_ALWAYS_INLINE __attribute__((always_inline))
#define TF_ATTRIBUTE_COLD __attribute__((cold))
#define TF_MUST_USE_RESULT __attribute__((warn_unused_result))
#define TF_FALLTHROUGH_INTENDED __attribute__((fallthrough))
#define TF_PREDICT_FALSE(condition) __builtin_expect(!!(condition), 0)
#define TF_PREDICT_TRUE(condition) __builtin_expect(!!(condition), 1)
#define ABSL_PREDICT_FALSE TF_PREDICT_FALSE
#define ABSL_PREDICT_TRUE TF_PREDICT_TRUE
#define ABSL_MUST_USE_RESULT TF_MUST_USE_RESULT
#define TF_ARRAYSIZE(array) (sizeof(array) / sizeof *(array))
#define TF_DISALLOW_COPY_AND_ASSIGN(Class) \
  Class(const Class&) = delete;            \
  Class& operator=(const Class&) = delete

// These annotations are for a static analysis that is not run, so they expand to nothing.
#define GUARDED_BY(lock)
#define TF_GUARDED_BY(lock)
#define ABSL_GUARDED_BY(lock)
#define PT_GUARDED_BY(lock)
#define TF_PT_GUARDED_BY(lock)
#define ABSL_PT_GUARDED_BY(lock)
#define EXCLUSIVE_LOCKS_REQUIRED(...)
#define TF_EXCLUSIVE_LOCKS_REQUIRED(...)
#define ABSL_EXCLUSIVE_LOCKS_REQUIRED(...)
#define SHARED_LOCKS_REQUIRED(...)
#define TF_SHARED_LOCKS_REQUIRED(...)
#define ABSL_SHARED_LOCKS_REQUIRED(...)
#define LOCKS_EXCLUDED(...)
#define TF_LOCKS_EXCLUDED(...)
#define ABSL_LOCKS_EXCLUDED(...)
#define NO_THREAD_SAFETY_ANALYSIS
#define TF_NO_THREAD_SAFETY_ANALYSIS
#define ABSL_NO_THREAD_SAFETY_ANALYSIS

// Nothing is ever left out of a build.
#define SHOULD_REGISTER_OP(name) 1
#define SHOULD_REGISTER_OP_KERNEL(name) 1

#define FX_PASTE(a, b) a##b
#define FX_EXPAND_AND_PASTE(a, b) FX_PASTE(a, b)
#define FX_UNIQUE_NAME(stem) FX_EXPAND_AND_PASTE(stem, __COUNTER__)
