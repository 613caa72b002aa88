#include "flowexec/cc/macros.h"
