#include "flowexec/cc/all.h"
#include "flowexec/cc/random.h"
