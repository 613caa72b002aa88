/* A TF_Status is the outcome of a call. A call that succeeds resets the status that it was
 * given. */
#ifndef FLOWEXEC_TF_STATUS_H
#define FLOWEXEC_TF_STATUS_H

#include "tensorflow/c/c_api_macros.h"

FX_BEGIN_C

typedef enum TF_Code {
  TF_OK,
  TF_CANCELLED,
  TF_UNKNOWN,
  TF_INVALID_ARGUMENT,
  TF_DEADLINE_EXCEEDED,
  TF_NOT_FOUND,
  TF_ALREADY_EXISTS,
  TF_PERMISSION_DENIED,
  TF_RESOURCE_EXHAUSTED,
  TF_FAILED_PRECONDITION,
  TF_ABORTED,
  TF_OUT_OF_RANGE,
  TF_UNIMPLEMENTED,
  TF_INTERNAL,
  TF_UNAVAILABLE,
  TF_DATA_LOSS,
  TF_UNAUTHENTICATED
} TF_Code;

typedef struct TF_Status TF_Status;

TF_Status* TF_NewStatus(void);
void TF_DeleteStatus(TF_Status* status);
/* Copies `message`, unless the code is TF_OK, which has none. */
void TF_SetStatus(TF_Status* status, TF_Code code, const char* message);
TF_Code TF_GetCode(const TF_Status* status);
/* Returns the message, which is valid until the status is set again or deleted. */
const char* TF_Message(const TF_Status* status);

FX_END_C

#include "flowexec/catching.h"

#endif
