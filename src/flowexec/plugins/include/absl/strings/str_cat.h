#include "flowexec/cc/status.h"
