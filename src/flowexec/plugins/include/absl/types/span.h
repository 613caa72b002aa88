#include "flowexec/cc/span.h"
