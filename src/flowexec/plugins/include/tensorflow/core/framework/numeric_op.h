#include "flowexec/cc/all.h"
#include "flowexec/cc/numeric_op.h"
