#include "flowexec/cc/strings.h"
