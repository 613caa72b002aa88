#include "flowexec/cc/all.h"
#include "flowexec/cc/tensor_format.h"
#include "flowexec/cc/windows.h"
