/* This header includes the whole C API. */
#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"
