/* This header has the macros and types that all headers of the C API share. */
#ifndef FLOWEXEC_C_API_MACROS_H
#define FLOWEXEC_C_API_MACROS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#ifdef __cplusplus
#define FX_BEGIN_C extern "C" {
#define FX_END_C }
#else
#define FX_BEGIN_C
#define FX_END_C
#endif

#define TF_CAPI_EXPORT
#define TF_OFFSET_OF_END(type, member) (offsetof(type, member) + sizeof(((type*)0)->member))

typedef unsigned char TF_Bool;

/* This is a view of text that flowexec owns. The text may have no terminator. */
typedef struct TF_StringView {
  const char* data;
  size_t len;
} TF_StringView;

#endif
